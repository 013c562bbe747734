# A model of SmolLM2's shape from scratch: 1,000 steps of four micro-batches, as a rank takes in the paper's recipe.
# Run it once for each precision, with sources.ar.path and sources.en.path, and compare the last held-out losses.
out: ../runs/precision
base_model: HuggingFaceTB/SmolLM2-135M
random_weights: true
sources:
  ar: {path: data/ar, language: ar}
  en: {path: data/en, language: en}
parallel: {micro_batch: 4}
pretrain:
  batch_tokens: 16K
  optimizer: {lr: 6.0e-4, warmup_steps: 100}
  validation: {tokens: 200K}
  stages:
    - {tokens: 16384000, seq_len: 1K, decay: true}
