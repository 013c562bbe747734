# The real benchmark files beside the checkout, as tasks. Answers are kept short, for a CPU.
eval:
  tasks: [arabic_mmlu, exams, aratrust, acva, piqa, sentiment, pud_ar_en, ntrex_en_ar, arcd, xquad, tydiqa]
  data:
    arabic_mmlu: ../../../shared/data/eval/arabic_mmlu/ArabicMMLU_subset.csv
    exams: ../../../shared/data/eval/exams/acegpt_exam_test.jsonl
    aratrust: ../../../shared/data/eval/aratrust/aratrust.csv
    piqa:
      path: ../../../shared/data/eval/piqa/valid.jsonl
      line_files: {label: ../../../shared/data/eval/piqa/valid-labels.lst}
  custom:
    acva:
      kind: classification
      path: ../../../shared/data/eval/acva/acva_test.jsonl
      text: question
      label: answer
      prompt: "السؤال: {text}\nالإجابة:"
    sentiment:
      kind: classification
      path: ../../../shared/data/eval/sentiment/PROD.csv
      label: polarity
      labels: {1: إيجابي, 0: محايد, -1: سلبي}
    pud_ar_en:
      kind: translation
      path: ../../../shared/data/eval/parallel/pud_ar_en.jsonl
      source: ar
      reference: en
      max_tokens: 64
    ntrex_en_ar:
      kind: translation
      max_tokens: 64
      line_files:
        source: ../../../shared/data/eval/parallel/newstest2019-src.eng.txt
        reference: ../../../shared/data/eval/parallel/newstest2019-ref.arb.txt
    arcd: {kind: qa, path: ../../../shared/data/eval/qa/arcd-test.json, max_tokens: 32}
    xquad: {kind: qa, path: ../../../shared/data/eval/qa/xquad.ar.json, max_tokens: 32}
    tydiqa: {kind: qa, path: ../../../shared/data/eval/qa/tydiqa-goldp-dev-arabic.json, max_tokens: 32}
    xquad_long: {kind: qa, path: ../../../shared/data/eval/qa/xquad.ar.json, lengths: [4K], retrieve: 2, max_tokens: 32}
