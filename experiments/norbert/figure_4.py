"""Figure 4: the MLP goes on with a GMVAE after its first layer."""

import fashion
from study import Study

if __name__ == "__main__":
    fashion.compare(Study(__doc__), "figure_4", list(fashion.GMVAES))
