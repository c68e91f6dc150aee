"""How many stored rows rescue a Gaussian posterior when classes arrive without task labels?"""

import bayes_cl as bcl

arms = {"owm": bcl.OWM(), "laplace": bcl.Laplace()}
arms |= {
    f"laplace + {size} a task": bcl.Arm(bcl.Laplace(), bcl.coresets.KCenter(size))
    for size in (4, 20)
}
print(bcl.compare(bcl.data.split_digits("class"), arms, seeds=1, evaluate="last", progress=False))
