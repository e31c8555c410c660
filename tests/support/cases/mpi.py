"""What a job of four MPI ranks trains: the module, and the DataModule's and the strategy's options."""

from support.training import Classifier, Embedded

CASES = {
    "whole": (Classifier, {}, {"grid": (2, 1, 2), "strict": True}),
    "sampled": (Classifier, {"batch_size": 25}, {"grid": (2, 2, 1), "strict": True}),
    "table": (Embedded, {"batch_size": 25}, {"grid": (4, 1, 1), "strict": True}),
}
