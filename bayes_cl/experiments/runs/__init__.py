"""Running the arms of an experiment: one run, pools of workers, and progress."""
