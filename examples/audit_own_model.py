"""Does it matter that my rows arrive in file order? An audit of one's own NumPyro model on a table.

    python examples/audit_own_model.py [TABLE.csv TARGET INPUT]

For posteriordb's kidiq data: kidiq.csv kid_score mom_iq. With no arguments, rows whose noise grows
along the file.
"""

import sys

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import bayes_cl as bcl


def regression(x, y=None):
    beta = numpyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), (2,)))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(beta[0] + beta[1] * x, sigma), obs=y)


random = np.random.default_rng(0)
if len(sys.argv) > 1:
    path, target, feature = sys.argv[1:]
    x, y = pd.read_csv(path)[[feature, target]].dropna().to_numpy(float).T
else:
    x = random.normal(100, 15, 64)
    y = random.normal(26 + 0.6 * x, np.linspace(8, 30, 64))

model = bcl.from_numpyro(regression)
for name, rows in {
    "in file order": np.arange(len(x)),
    "shuffled": random.permutation(len(x)),
}.items():
    tasks = [(x[batch], y[batch]) for batch in np.array_split(rows, 4)]
    result = bcl.audit(model, {"vcl": bcl.VCL(covariance="full")}, tasks, orders=1)
    errors = result.frame.query("after_task == 3 and metric == 'mean_error' and subject == 'sigma'")
    print(f"\nFour batches {name}. The error of sigma's mean, in reference sds:")
    print(errors[["source", "value", "noise_floor"]].round(2).to_string(index=False))
    print(result.findings["vcl"])
