"""Every tuned number of the sampler, with its reason. `docs/sampler.md` says how they were tuned.

Lengths are in units of a parameter's prior spread, and costs are minus log likelihoods.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class FitTuning:
    """How a mixture is fitted: quickly for moves, and with care for the final weights."""

    points: int
    points_per_dimension: int
    iterations: int
    #: The weight of one heavy-tailed component over the whole population.
    broad_share: float
    #: The weight of a wider copy of each component, which covers what the fit missed.
    halo_share: float
    #: The weight of the optimiser's modes, even where the fit covers them.
    mode_share: float


@dataclass(frozen=True)
class Tuning:
    # The population. A covariance needs tens of particles per dimension.
    particles: int = 1000
    particles_per_dimension: int = 60
    #: Batches to spend on finding enough draws with any weight.
    max_first_batches: int = 60
    #: With so large a share of the prior surviving, the draws themselves find every mode.
    common_survival: float = 0.05
    #: Searches, each with twice the particles, before giving up.
    max_searches: int = 4
    #: Two searches agree within so many standard errors.
    agreement: float = 4.0

    # Failed runs and solver error.
    #: The share of unsolved runs that could move the evidence by about its standard error.
    unsolved_share: float = 0.01
    #: Below this factor on the tolerances, rounding error takes over.
    finest_accuracy: float = 1e-7
    check_refinement: float = 100.0
    #: Enough particles for a median, or for the quantile of solver error that must be small.
    n_checked: int = 24
    checked_quantile: float = 0.7
    #: How far solver error may move the log evidence, during the search and at its end.
    passing_shift: float = 0.1
    final_shift: float = 0.005
    #: A model was wrongly rejected if a finer solve lifts it by so many nats, or by this share of
    #: its threshold, to above this quantile of the kept ones.
    wrong_rejection: float = 5.0
    edge_width: float = 0.2
    typical_quantile: float = 0.01
    #: A smooth response changes 10,000 times less, in its square, over the first probe than over
    #: the second. It is chaotic if it changes by this share.
    chaos_probes: tuple[float, float] = (1e-5, 1e-3)
    chaos_saturation: float = 0.02
    #: With so much of the prior chaotic, not finding a fit says nothing about the class.
    chaotic_share: float = 0.25

    # Starts. The first wave costs about as much as two batches per dimension.
    particles_per_start: int = 50
    least_starts: int = 4
    draws_per_start: int = 10
    #: Clustering compares every pair of so many draws.
    max_clustered: int = 2000
    #: Each wave doubles the starts. Waves beyond the patient ones need new modes to turn up.
    patient_waves: tuple[int, int] = (3, 5)
    least_hits: int = 3
    sure_hits: int = 10
    max_waves: int = 9
    #: The accepted chance of overlooking a mode that is as easy to reach as the others.
    mode_risk: float = 0.002
    unseen_share: float = 0.003
    max_modes: int = 300
    #: A mode this far below the heaviest holds under a thousandth of the mass.
    heavy_log_mass: float = 7.0
    negligible_log_mass: float = 15.0
    #: Survivors reach about three standard deviations of the errors, which is ten in variance.
    falsifier_temperature: float = 10.0
    #: A direction whose posterior is over a tenth as wide as its prior may be a ridge.
    ridge_curvature: float = 100.0
    curvature_error: float = 1e-3

    # Levenberg-Marquardt.
    max_iterations: int = 40
    #: Short enough for curved valleys, and long enough to rise above a solver's error.
    probe_length: float = 1e-4
    #: A stochastic simulator may be rough even with its noise held fixed.
    noisy_probe_length: float = 0.02
    first_damping: float = 0.1
    near_damping: float = 1e-5
    #: Each step tries these multiples of the damping at once, since batches are cheaper.
    damping_trials: tuple[float, ...] = (0.05, 2.0)
    #: How far each trial may go towards a bound. Landing on one early traps a descent.
    bound_reaches: tuple[float, ...] = (0.95, 0.8, 0.6)
    on_bound: float = 1e-7
    active_set_rounds: int = 5
    #: The cost is nearly straight in a σ that is too large, so its Newton step needs a limit.
    nuisance_step: float = 1.0
    #: A descent ends once it could gain under `cost_tolerance`, or after `max_setbacks` steps that
    #: each closed under `least_progress` of its distance to the best, plus `cost_scale`.
    cost_tolerance: float = 2e-3
    converged_cost: float = 0.1
    max_setbacks: int = 3
    least_progress: float = 0.03
    cost_scale: float = 5.0
    #: Horizons grow from this share of a record, if that has so many values per parameter.
    first_horizon: float = 0.05
    n_horizons: int = 9
    long_record: int = 8
    whole_record_every: int = 3

    # BFGS, which needs more steps since it learns its curvature on the way.
    max_opaque_iterations: int = 110
    first_opaque_step: float = 2.0
    max_opaque_setbacks: int = 6
    least_opaque_progress: float = 0.005
    backtracks: int = 6
    backtrack_factors: tuple[float, float] = (0.1, 0.5)
    opaque_probe_lengths: tuple[float, float] = (1e-6, 1e-4)
    #: Probes for a gradient, and for a curvature, in units of the posterior's own width.
    opaque_probe_share: float = 0.05
    curvature_probe: float = 0.5
    #: Twice the simulations that each wave may spend on second differences.
    curvature_budget: int = 2000

    widest_noise: float = 2.2
    perturbed_slack: float = 2.0
    n_perturbed: int = 100
    perturbed_iterations: int = 3

    # The closest model.
    n_minimax_starts: int = 8
    #: The last norm is within about 1% of the largest residual.
    norm_powers: tuple[float, ...] = (4.0, 16.0, 64.0, 256.0)
    norm_iterations: int = 10
    norm_scale: float = 100.0
    offspring_per_dimension: int = 8
    max_generations: int = 40
    closest_tolerance: float = 1e-3

    # Symmetries.
    #: Optima are separate if a coordinate differs by so many of its standard deviations.
    mode_separation: float = 4.0
    n_symmetry_tests: int = 16
    nearest_test: float = 0.02
    symmetry_share: float = 0.05
    #: In nats, and in standard deviations: optima are located only so well.
    symmetry_tolerance: float = 0.2
    symmetry_attempts: int = 6
    #: All the orders of seven labels.
    max_copies: int = 5040
    #: Spread evenly over the copies, since the prior at a mode is not quite its mass.
    even_copy_share: float = 0.2

    # Modes as components.
    move_modes: int = 16
    least_mode_share: float = 1e-5
    #: The mean of a half-normal law, in standard deviations.
    bound_clearance: float = 0.8
    #: About the standard deviation of a uniform law over one integer's interval.
    index_width: float = 0.25
    #: A fitted mixture lacks a mode where its density is so many nats too low.
    lacking_log_density: float = 2.0
    lacking_share: float = 0.5
    max_charts: int = 8
    apart_distance: float = 40.0
    own_component_share: float = 0.002

    # Tempering.
    #: The share of the effective size that a level keeps. The last may keep `last_step` of that.
    step_share: float = 0.3
    last_step: float = 0.6
    #: Enough, in units of their spread, to remove all but the best of some tied scores.
    largest_step: float = 30.0
    guided_share: float = 0.5
    #: A level ends once particles keep no more than this correlation with their ancestors.
    memory_goal: float = 0.5
    least_sweeps: int = 4
    sweeps_per_dimension: float = 0.1
    #: A level that mixed worse than this calls for a thorough fit at the next.
    thorough_memory: float = 0.7
    max_visits: int = 8
    finest_blur: float = 1e-6
    max_refits: int = 10
    dimensions_per_refit: int = 20
    drift_errors: float = 3.0
    settled_growth: float = 0.05
    #: A search has stalled if so many levels closed under `stall_progress` of the way to the goal.
    stall_levels: int = 3
    stall_progress: float = 0.05
    floor_margin: float = 0.1
    known_survivor_patience: int = 3
    plateau_levels: int = 40
    max_levels: int = 2000

    # Moves.
    local_steps: tuple[float, ...] = (0.8, 0.4, 0.15)
    #: Differences are scaled by at least this: for a few coordinates, and for all.
    shortest_differences: tuple[float, float] = (0.4, 0.01)
    #: Each kind keeps a small share, so that it is noticed when it starts to work.
    least_move_share: float = 0.03
    move_greed: float = 3.0
    move_memory: float = 0.7
    #: Short moves count for more than their share: they are what keeps particles distinct.
    short_move_power: float = 0.7
    #: Of a proposal that needs no simulation, in simulations.
    proposal_cost: float = 0.2

    # Mixtures.
    move_fit: FitTuning = FitTuning(2000, 100, 8, 0.05, 0.0, 0.08)
    importance_fit: FitTuning = FitTuning(3000, 400, 12, 0.25, 0.3, 0.04)
    #: For an ordinary fit, and a thorough one.
    max_components: tuple[int, int] = (12, 40)
    #: A component needs these points, and these for each entry of its covariance.
    points_per_component: int = 20
    points_per_entry: float = 0.75
    costly_dimensions: int = 8
    least_freedom: float = 5.0
    freedom_per_dimension: float = 1.0
    broad_freedom: float = 3.0
    shear_stretch: float = 3.0
    broad_stretch: float = 1.25
    spreading_growth: float = 0.15
    linear_power: float = 0.25
    plain_share: float = 0.2
    #: The halo's width in up to `few_dimensions`. Beyond, it keeps the same ratio of volumes.
    halo_width: float = 1.9
    few_dimensions: int = 5
    #: Particles are correlated, and about so many are worth one independent draw.
    particles_per_draw: float = 3.0
    widest_noise_band: float = 0.6
    least_noise_share: float = 0.7

    # Transforms.
    #: The nats per point that a transform must gain, to be worth its noise and its time.
    least_gain: float = 0.2
    link_cost: float = 0.1
    pressing_distance: float = 3.0
    #: A column competes with residuals as a facet, which spans about 1.7 standard deviations.
    column_facet: float = 0.3
    points_per_term: int = 5
    max_terms: int = 250
    max_degree: int = 4
    spline_knots: int = 14
    max_spline_columns: int = 3
    max_dense_columns: int = 16
    max_paired_columns: int = 64
    products_per_block: int = 3
    least_curved_share: float = 0.1

    # Importance sampling. Efficiencies are effective draws per draw.
    adaptive_rounds: int = 4
    max_spreadings: int = 2
    max_rounds: int = 7
    #: Above the first, refitting cannot pay. Below the last, replicates are cheaper.
    good_efficiency: float = 0.3
    refit_payback: float = 3.0
    thorough_efficiency: float = 0.035
    poor_efficiency: float = 0.015
    least_efficiency: float = 0.01
    #: In units of the usual batch.
    largest_first_batch: int = 3
    largest_batch: int = 4
    least_effective: int = 10
    #: The largest weight's share of the variance, below which the weights' tail does not matter.
    max_dominance: float = 0.02
    #: The limit of Vehtari et al., "Pareto smoothed importance sampling" (2024).
    max_pareto_k: float = 0.7
    unseen_draws: float = 30.0
    least_unseen_weight: float = 100.0
    least_prior_share: float = 0.02
    thinness_power: float = 0.7
    flattening: float = 0.8
    least_fit_share: float = 0.15

    # Replicates.
    n_replicates: int = 16
    replicate_particles: int = 4
    replicate_step_share: float = 0.5
    replicate_memory: float = 0.3
    replicate_sweeps: float = 3.0
    #: The standard error to reach in up to 20 dimensions. It grows in proportion beyond.
    replicate_se: float = 0.1
    replicate_attempts: int = 4
    replicate_agreement: float = 2.0


TUNING = Tuning()
