"""The volatility model under SMC² of `particles`, which needs NumPy 1 and so its own Python."""

import json
import subprocess
import sys
import time

import numpy as np

ROWS = 200


def main(options):
    from .accuracy import reference, streamed
    from .cases import CASES, returns

    case, y = CASES["volatility"], returns(options.data_dir)[-ROWS:]
    names, mean, sd = reference("volatility", y)

    def report(who, seconds, means, sds):
        shift, ratio = np.abs((means - mean[:3]) / sd[:3]).max(), np.abs(sds / sd[:3] - 1).max()
        print(f"{who}: {seconds:.0f} s, worst errors {shift:.2f} sd and {ratio:.0%}", flush=True)

    for seed in range(options.seeds):
        began = time.perf_counter()
        learner = streamed(case, y, None, seed)
        seconds = time.perf_counter() - began
        theta = learner.posterior.sample(8192)
        draws = learner.model.constrain(theta, [learner.template()])
        values = np.stack([draws[name] for name in names], 1)
        report("bayes_cl", seconds, values.mean(0), values.std(0))
        given = json.dumps([y.tolist(), names, options.particles, seed])
        seconds, *moments = json.loads(subprocess.check_output([options.python, __file__, given]))
        report(f"SMC², {options.particles} × 100 particles", seconds, *map(np.array, moments))


def peer(y, names, count, seed):
    import particles
    from particles import distributions, smc_samplers, state_space_models

    class Volatility(state_space_models.StateSpaceModel):
        def PX0(self):
            return distributions.Normal(self.mu, self.size)

        def PX(self, t, last):
            return distributions.Normal(self.mu + self.keep * (last - self.mu), self.size)

        def PY(self, t, last, h):
            return distributions.Normal(0, np.exp(h / 2))

    priors = {
        "mu": distributions.Normal(0, 2),
        "keep": distributions.Beta(20, 1.5),
        "size": distributions.TruncNormal(0, 0.5, 0, 100),
    }
    np.random.seed(seed)
    began = time.perf_counter()
    sampler = smc_samplers.SMC2(Volatility, distributions.StructDist(priors), np.array(y))
    run = particles.SMC(fk=sampler, N=count // 10)  # each starts a waste-free chain of ten
    run.run()
    values = np.stack([run.X.theta[name] for name in names], 1)
    mean = run.W @ values
    return time.perf_counter() - began, [*mean], [*np.sqrt(run.W @ (values - mean) ** 2)]


if __name__ == "__main__":
    print(json.dumps(peer(*json.loads(sys.argv[1]))))
