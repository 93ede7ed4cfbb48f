"""Figure 5: the MLP goes on with dropout after its first layer."""

import fashion
from study import Study

if __name__ == "__main__":
    fashion.compare(Study(__doc__), "figure_5", ["dropout 0.1", "dropout 0.5"])
