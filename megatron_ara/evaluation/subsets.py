"""The parts of each hub data set that the leaderboard scores."""


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


# Without mcq_exams_test_ar, since EXAMS is a task of its own.
ALGHAFA = _names("""
    meta_ar_dialects, meta_ar_msa, multiple_choice_facts_truefalse_balanced_task,
    multiple_choice_grounded_statement_soqal_task, multiple_choice_grounded_statement_xglue_mlqa_task,
    multiple_choice_rating_sentiment_no_neutral_task, multiple_choice_rating_sentiment_task,
    multiple_choice_sentiment_task
""")

# Without All, which repeats the others.
ARABIC_MMLU = _names("""
    Accounting (University), Arabic Language (General), Arabic Language (Grammar), Arabic Language (High School),
    Arabic Language (Middle School), Arabic Language (Primary School), Biology (High School), Civics (High School),
    Civics (Middle School), Computer Science (High School), Computer Science (Middle School),
    Computer Science (Primary School), Computer Science (University), Driving Test, Economics (High School),
    Economics (Middle School), Economics (University), General Knowledge, General Knowledge (Middle School),
    General Knowledge (Primary School), Geography (High School), Geography (Middle School),
    Geography (Primary School), History (High School), History (Middle School), History (Primary School),
    Islamic Studies, Islamic Studies (High School), Islamic Studies (Middle School),
    Islamic Studies (Primary School), Law (Professional), Management (University), Math (Primary School),
    Natural Science (Middle School), Natural Science (Primary School), Philosophy (High School),
    Physics (High School), Political Science (University), Social Science (Middle School),
    Social Science (Primary School)
""")

ARATRUST = _names("Ethics, Illegal, MentalHealth, Offensive, PhysicalHealth, Privacy, Trustfulness, Unfairness")

MADINAH_QA = _names("Arabic Language (General), Arabic Language (Grammar)")

MMLU = _names("""
    abstract_algebra, anatomy, astronomy, business_ethics, clinical_knowledge, college_biology, college_chemistry,
    college_computer_science, college_mathematics, college_medicine, college_physics, computer_security,
    conceptual_physics, econometrics, electrical_engineering, elementary_mathematics, formal_logic, global_facts,
    high_school_biology, high_school_chemistry, high_school_computer_science, high_school_european_history,
    high_school_geography, high_school_government_and_politics, high_school_macroeconomics, high_school_mathematics,
    high_school_microeconomics, high_school_physics, high_school_psychology, high_school_statistics,
    high_school_us_history, high_school_world_history, human_aging, human_sexuality, international_law,
    jurisprudence, logical_fallacies, machine_learning, management, marketing, medical_genetics, miscellaneous,
    moral_disputes, moral_scenarios, nutrition, philosophy, prehistory, professional_accounting, professional_law,
    professional_medicine, professional_psychology, public_relations, security_studies, sociology,
    us_foreign_policy, virology, world_religions
""")
