"""What averaging a layer's inputs costs deep OWM, on the digits.

Each choice gets its best α on validation rows.
"""

import bayes_cl as bcl


def accuracy(stream, inputs, alpha, **options):
    scheme = bcl.OWM(
        inputs=inputs, relative_alpha=alpha, exact_readout=False, batch_size=40, lr=3.0, clip=0.05
    )
    results = bcl.compare(
        stream, [scheme], model=bcl.Network([100], 1.0), evaluate="last", progress=False, **options
    )
    return results.summary().iloc[0]


for stream in (bcl.data.permuted_digits(3), bcl.data.split_digits("class", classes=5)):
    for inputs in ("examples", "batch-means", "task-means"):
        scores = {
            a: accuracy(stream, inputs, a, seeds=1, validation=0.2)["accuracy"]
            for a in (1e-4, 1e-3, 1e-2, 0.1, 1)
        }
        alpha = max(scores, key=scores.get)
        test = accuracy(stream, inputs, alpha, seeds=3)
        print(
            f"{stream.name:16}{inputs:12} {test['accuracy']:.1%} ± {test['accuracy_se']:.1%} "
            f"at relative α {alpha}"
        )
