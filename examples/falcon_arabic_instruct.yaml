# Falcon-Arabic-Instruct (Boussaha et al., section 5): SFT on 4.3M conversations, then DPO.
# The values are the paper's table 4, and also the defaults. What it does not give is marked "ours".
# This recipe has run only on a tiny model, on a CPU.
out: ../runs/falcon-arabic-instruct
base_model: ../runs/falcon-arabic-7b/hf  # from falcon_arabic_7b.yaml

sft:
  data:  # the paths are ours; a folder may hold files of any layout
    - {name: arabic, path: data/sft/ar, weight: 55}  # Aya, WikiReading, Bactrian-X and synthetic chats
    - {name: english, path: data/sft/en, weight: 45}  # Tulu 3
  seq_len: 8K  # ours
  batch_size: 512
  epochs: 3
  warmup: 0.03
  optimizer: {lr: 1.0e-6, min_lr: 6.0e-8, betas: [0.9, 0.99], eps: 1.0e-15, decay: linear}

align:
  data:
    - {path: data/pairs/argilla}  # 2A2I/argilla-dpo-mix-7k-arabic
    - {path: data/pairs/orca}  # multilingual/orca_dpo_pairs
    - {path: data/pairs/tulu}  # Tulu 3
  loss: dpo  # divided by the answers' lengths: ours, as Tulu 3 does it with this beta
  beta: 5
  seq_len: 4K  # ours
  batch_size: 128
  epochs: 1
  warmup: 0.05
  optimizer: {lr: 1.0e-7, betas: [0.9, 0.99], eps: 1.0e-8, decay: linear}
