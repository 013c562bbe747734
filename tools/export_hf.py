"""Write a run's newest checkpoint, or a given one, as a Hugging Face model.

python tools/export_hf.py RUN --out DIR
"""

import sys

from megatron_ara.cli.app import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
