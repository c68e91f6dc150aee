"""What are the correlations between a layer's weights worth?

Laplace runs with and without them, on permuted digits.
"""

import bayes_cl as bcl

schemes = {
    "finetune": bcl.FineTune(),
    "laplace, diagonal": bcl.Laplace(covariance="diagonal"),
    "laplace, kronecker": bcl.Laplace(covariance="kronecker"),
}
print(
    bcl.compare(
        bcl.data.permuted_digits(5),
        schemes,
        model=bcl.Network(prior_scale=0.3),
        seeds=2,
        progress=False,
    )
)
