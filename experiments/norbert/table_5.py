"""Table 5: seq2seq on Multi30k, with a GMVAE on the encoder's output."""

import lstms
from study import Study

if __name__ == "__main__":
    lstms.compare(Study(__doc__), "multi30k", "code")
