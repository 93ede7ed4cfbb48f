"""Table 8: long sentences as BERT and Top NoRBERT rewrite them."""

import berts
from study import Study, print_examples

if __name__ == "__main__":
    print_examples(berts.scores(Study(__doc__), "low", ("BERT", "Top")), least_words=16)
