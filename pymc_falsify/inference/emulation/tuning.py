"""The tuned numbers of emulation. `docs/emulation.md` says what they were tuned on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EmulationTuning:
    # Runs.
    default_budget: int = 1000
    #: Of the stored runs, so many are fitted: the latest, and others that are far apart.
    max_fitted: int = 1500
    prior_draws: int = 1000
    #: The priors' outermost draws would set the scale of a heavy-tailed parameter.
    trimmed_share: float = 0.002
    first_runs_per_input: int = 3
    least_first_runs: int = 8
    #: First designs to try, while too few of their runs have a solution.
    first_attempts: int = 4
    #: Batches grow with the runs so far, so that the number of fits is about their logarithm.
    least_batch: int = 4
    batch_share: float = 0.125

    # Sampling between batches, which needs to be quick more than exact.
    particles: int = 200
    particles_per_dimension: int = 20
    #: The budget, for each coordinate of each particle, counting at least `few_dimensions`.
    simulations_per_coordinate: int = 150
    few_dimensions: int = 4
    #: Draws on which the error is measured, and simulators drawn from the emulator for it.
    survey_draws: int = 2500
    realisations: int = 40
    #: A sample of fewer effective draws is too thin to measure it.
    effective: float = 100.0
    #: The share of those draws whose weights are clipped.
    clipped_share: float = 0.1
    #: Points from which runs are chosen, and the weight of one that is unlikely to count.
    candidates: int = 300
    least_doubt: float = 0.01

    # When to stop. Each goal is for a root mean square over the simulators that the runs allow.
    evidence_goal: float = 0.04
    #: In posterior standard deviations, for the mean that moves the most.
    shift_goal: float = 0.04
    #: The total variation distance. Errors that cancel in the evidence still show here.
    distance_goal: float = 0.15
    #: The share of the cautious posterior that may lie where the error is `far_spread` times its
    #: upper decile among the survivors. That is where another mode could hide.
    unexplored_goal: float = 0.02
    far_spread: float = 3.0
    #: A share of the prior in which the emulator knows next to nothing counts so many times.
    blind_weight: float = 5.0
    #: Real errors of the evidence were up to about this many times those of the drawn simulators,
    #: in which the kernel is taken as known.
    understatement: float = 1.7
    #: The full sampling measures the errors again, with its own noise.
    final_slack: float = 1.3
    #: From this multiple of the goals on, runs are taken to test the emulator among the survivors.
    testing_ratio: float = 4.0
    #: So many tests in a row must pass. A feature that holds a fifth of the survivors escapes
    #: them once in 100 times, and the runs before them look for it too.
    tests: int = 20
    #: A batch fails if its errors are this many times the stated ones, in root mean square.
    failed_score: float = 3.0
    #: The stated error is raised to match that of so many of the latest runs.
    scored_runs: int = 12

    # When to give up: once doubling the runs has not cut any error to this share.
    least_progress: float = 0.75
    patience: int = 80
    patience_per_input: int = 20
    #: With so large a share of the survivors among crashes, more runs cannot help.
    hopeless_crash_share: float = 0.1

    #: The error falls about as this power of the runs, which gives the time left.
    convergence_power: float = 2.0


EMULATION = EmulationTuning()
