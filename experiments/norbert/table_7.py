"""Table 7: seq2seq with attention on SNLI, with option 2."""

import lstms
from study import Study

if __name__ == "__main__":
    lstms.compare(Study(__doc__), "snli", "contexts")
