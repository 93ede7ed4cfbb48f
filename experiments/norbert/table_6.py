"""Table 6: seq2seq with attention on Multi30k, with options 1 and 2."""

import lstms
from study import Study

if __name__ == "__main__":
    lstms.compare(Study(__doc__), "multi30k", "states", "contexts")
