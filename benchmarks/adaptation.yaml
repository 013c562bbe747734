# SmolLM2-135M plus 8,192 tokens, at a size that two cores can run. benchmarks/adaptation.py fills in the paths.
out: ../runs/adaptation
base_model: HuggingFaceTB/SmolLM2-135M
sources:
  ar_msa: {path: ar_msa.jsonl.gz, language: ar, category: wiki}
  ar_news: {path: ar_news.jsonl.gz, language: ar, category: news}
  ar_dialect: {path: ar_dialect.jsonl.gz, language: ar, category: dialects}
  ar_classical: {path: ar_classical.jsonl.gz, language: ar, category: classical}
  en: {path: en.jsonl.gz, language: en, category: wiki}
  code: {path: code.jsonl.gz, category: code}
  math: {path: math.jsonl.gz, category: math}
held_out: 0.03
clean: {}
tokenizer: {new_tokens: 8192}
precision: bf16
parallel: {micro_batch: 4}
pretrain:
  batch_tokens: 2K
  optimizer: {lr: 6.0e-5, warmup_steps: 4}
  validation: {tokens: 512}
  stages:
    - {name: start, tokens: 32768, seq_len: 128, mix: {ar_msa: 50, ar_news: 10, en: 40}}
    - name: main
      tokens: 65536
      seq_len: 256
      shares:
        language: {ar: 75, other: 25}
        category: {wiki: 78, news: 10, dialects: 4, classical: 4, code: 2, math: 2}
    - {name: decay, tokens: 32768, seq_len: 512, decay: true, mix: {ar_msa: 65, ar_news: 10, en: 25}, parallel: {micro_batch: 2}}
eval: {held_out_bytes: 20K}
