# Falcon-Arabic (Boussaha et al., "Adapting Falcon3-7B Language Model for Arabic"): 566.7B tokens on 32 × 8 H100s.
# What the paper does not give is marked "ours". This recipe has not run on a GPU or a cluster.
out: ../runs/falcon-arabic-7b
base_model: tiiuae/Falcon3-7B-Base

# The categories are those of the paper's table 2. Which language has which, and the paths, are ours.
# The sizes are made up, so that `megatron-ara plan` works before there is a corpus; `run` does not read them.
sources:
  ar_textbooks: {path: data/ar/textbooks, language: ar, category: textbooks, tokens: 25B}
  ar_hq: {path: data/ar/hq, language: ar, category: hq, tokens: 15B}
  ar_math: {path: data/ar/math, language: ar, category: math, tokens: 15B}
  ar_synthetic: {path: data/ar/synthetic, language: ar, category: synthetic, tokens: 20B}
  ar_dialects: {path: data/ar/dialects, language: ar, category: dialects, tokens: 1B}
  ar_news: {path: data/ar/news, language: ar, category: news, tokens: 25B}
  ar_web: {path: data/ar/web, language: ar, category: web, tokens: 150B}
  en_textbooks: {path: data/en/textbooks, language: en, category: textbooks, tokens: 80B}
  en_hq: {path: data/en/hq, language: en, category: hq, tokens: 50B}
  en_math: {path: data/en/math, language: en, category: math, tokens: 80B}
  en_synthetic: {path: data/en/synthetic, language: en, category: synthetic, tokens: 50B}
  en_news: {path: data/en/news, language: en, category: news, tokens: 20B}
  en_web: {path: data/en/web, language: en, category: web, tokens: 500B}
  code: {path: data/code, language: code, category: code, tokens: 100B}
  multilingual: {path: data/multilingual, language: multi, category: multilang, tokens: 10B}

clean: {}  # ours

# The paper's methods. Remove both `method` lines and `dictionary` for our defaults, which do better.
tokenizer:
  new_tokens: 32768
  method: merge
embeddings:
  method: wechsel
  weighting: cosine
  dictionary: data/en_ar.tsv

precision: fp8  # ours. With no `parallel`, each stage gets the layout that `plan` shows

pretrain:
  batch_tokens: 8M  # ours
  optimizer: {lr: 1.0e-4, min_lr: 1.0e-6, warmup_steps: 500}  # ours; the paper says only that the last stage decays
  checkpoint: {every_steps: 500, keep: 2}  # ours
  stages:  # tokens and languages in billions, from table 3; lengths and categories in percent, from table 2
    - name: 1.1
      tokens: 29.55B
      seq_len: 8K
      shares:
        language: {ar: 0.00, other: 29.55}
        category: {textbooks: 11.74, code: 13.85, hq: 14.69, math: 2.94, synthetic: 15.67,
                   dialects: 0.00, news: 0.00, multilang: 0.58, web: 40.53}
    - name: 1.2
      tokens: 38.28B
      seq_len: 8K
      shares:
        language: {ar: 5.54, other: 32.74}
        category: {textbooks: 0.69, code: 3.69, hq: 29.13, math: 15.55, synthetic: 0.00,
                   dialects: 0.00, news: 7.54, multilang: 0.66, web: 42.74}
    - name: 1.3
      tokens: 45.92B
      seq_len: 8K
      shares:
        language: {ar: 13.83, other: 32.09}
        category: {textbooks: 1.72, code: 5.23, hq: 9.97, math: 8.20, synthetic: 15.31,
                   dialects: 0.11, news: 0.46, multilang: 0.83, web: 58.17}
    - name: 1.4
      tokens: 176.91B
      seq_len: 8K
      shares:
        language: {ar: 78.30, other: 98.61}
        category: {textbooks: 11.65, code: 11.93, hq: 3.36, math: 12.08, synthetic: 5.54,
                   dialects: 0.06, news: 1.77, multilang: 0.46, web: 53.15}
    - name: 2
      tokens: 86.67B
      seq_len: 16K
      shares:
        language: {ar: 38.61, other: 48.06}
        category: {textbooks: 31.59, code: 9.71, hq: 13.51, math: 4.74, synthetic: 5.89,
                   dialects: 0.13, news: 3.38, multilang: 1.27, web: 29.78}
    - name: 3
      tokens: 62.62B
      seq_len: 32K
      shares:
        language: {ar: 28.62, other: 34.00}
        category: {textbooks: 38.58, code: 2.71, hq: 3.23, math: 16.08, synthetic: 15.70,
                   dialects: 0.17, news: 0.29, multilang: 0.38, web: 22.86}
    - name: decay
      tokens: 126.73B
      seq_len: 32K
      decay: true
      shares:
        language: {ar: 57.39, other: 69.34}
        category: {textbooks: 18.89, code: 1.61, hq: 4.85, math: 30.25, synthetic: 12.56,
                   dialects: 0.16, news: 22.08, multilang: 0.20, web: 9.40}
