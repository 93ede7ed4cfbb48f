"""Figure 3: the MLP overfits Fashion-MNIST."""

import fashion
from study import Study

if __name__ == "__main__":
    study = Study(__doc__)
    result, _ = fashion.pretrained(study)
    study.save("figure_3", fashion.plot({"pre-training": result}))
    print(f"The validation loss is lowest after epoch {result.curve.validation.idxmin()}.")
