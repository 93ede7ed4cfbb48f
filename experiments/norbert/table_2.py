"""Table 2: BLEU at three rates of masking."""

import berts
from study import Study

if __name__ == "__main__":
    berts.print_by_rate(Study(__doc__), "bleu")
