"""Every tuned number of the sampler, with its reason. CONTRIBUTING.md says how to tune them.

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
    #: The least effective size for each component.
    effective_per_component: float = 1.0


@dataclass(frozen=True)
class Tuning:
    # The population. A covariance needs tens of particles per dimension.
    particles: int = 1000
    particles_per_dimension: int = 60
    #: Tempering halves its particles for so many descents that reached the best fit, down to this.
    hits_per_halving: float = 3.0
    least_particles_per_dimension: int = 30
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
    #: A check must be far more accurate than the solve that it checks.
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
    #: The best fit of a noisy simulator is run again so often. It could survive by luck if it
    #: misses by under so many of those runs' standard deviations.
    luck_reruns: int = 100
    luck_deviations: float = 3.0
    #: A smooth response changes 10,000 times less, in its square, over the first probe than over
    #: the second. It is chaotic if it changes by this share.
    chaos_probes: tuple[float, float] = (1e-5, 1e-3)
    chaos_saturation: float = 0.02
    #: With so much of the prior chaotic, not finding a fit says nothing about the class.
    chaotic_share: float = 0.25

    # Starts. The first wave costs about as much as two batches per dimension.
    particles_per_start: int = 50
    #: Fewer starts say nothing, and each is chosen from among several draws.
    least_starts: int = 4
    draws_per_start: int = 10
    #: Clustering compares every pair of so many draws.
    max_clustered: int = 2000
    #: Each wave doubles the starts. Waves beyond the patient ones need new modes to turn up.
    patient_waves: tuple[int, int] = (3, 5)
    #: A best fit reached less often than this is in doubt. From `sure_hits` on it is easy to reach.
    least_hits: int = 3
    sure_hits: int = 10
    #: Enough for `max_modes`, whose components then dominate the cost of a density.
    max_waves: int = 9
    #: The accepted chance of overlooking a mode that is as easy to reach as the others.
    mode_risk: float = 0.002
    #: Mass that may go unseen: well under the standard error of a default run.
    unseen_share: float = 0.003
    max_modes: int = 300
    #: A mode this far below the heaviest holds under a thousandth of the mass.
    heavy_log_mass: float = 7.0
    negligible_log_mass: float = 15.0
    #: Survivors reach about three standard deviations of the errors, which is ten in variance.
    falsifier_temperature: float = 10.0
    #: Times the standard deviation of a stochastic simulator's cost, which is added to that.
    noise_temperature: float = 3.0
    #: A direction whose posterior is over a tenth as wide as its prior may be a ridge.
    ridge_curvature: float = 100.0
    #: Of second differences at `probe_length`, relative to the steepest curvature.
    curvature_error: float = 1e-3

    # Levenberg-Marquardt.
    #: The horizons, and then enough for a long curved valley.
    max_iterations: int = 40
    #: Short enough for curved valleys, and long enough to rise above a solver's error.
    probe_length: float = 1e-4
    #: A stochastic simulator may be rough even with its noise held fixed.
    noisy_probe_length: float = 0.02
    #: Under noise a descent never settles, so it ends after the steps that a smooth one needs.
    noisy_iterations: int = 12
    #: A step has only followed the noise if it gains under so many times what new noise changed.
    noisy_gain: float = 3.0
    #: A descent from the prior starts cautiously, and one from near an optimum does not.
    first_damping: float = 0.1
    near_damping: float = 1e-5
    #: Each step tries these multiples of the damping at once, since batches are cheaper.
    damping_trials: tuple[float, ...] = (0.05, 2.0)
    #: How far each trial may go towards a bound. Landing on one early traps a descent.
    bound_reaches: tuple[float, ...] = (0.95, 0.8, 0.6)
    #: A coordinate this near a bound is held there. Each round of the active set holds more.
    on_bound: float = 1e-7
    active_set_rounds: int = 5
    #: The cost is nearly straight in a σ that is too large, so its Newton step needs a limit.
    nuisance_step: float = 1.0
    #: A descent ends once it could gain under `cost_tolerance`, or after `max_setbacks` steps that
    #: each closed under `least_progress` of its distance to the best, plus `cost_scale`.
    cost_tolerance: float = 2e-3
    max_setbacks: int = 3
    least_progress: float = 0.03
    cost_scale: float = 5.0
    #: A descent that could gain no more than this counts as having found an optimum.
    converged_cost: float = 0.1
    #: Horizons grow from this share of a record, if that has so many values per parameter.
    first_horizon: float = 0.05
    n_horizons: int = 9
    long_record: int = 8
    #: One descent in so many has no horizon.
    whole_record_every: int = 3
    #: Jacobians that differ by less than this share differ only by the rounding of their probes.
    linear_change: float = 1e-8

    # BFGS, which needs more steps since it learns its curvature on the way.
    max_opaque_iterations: int = 110
    #: A long first step, cut back by the line search, reaches the best basin most often.
    first_opaque_step: float = 2.0
    #: BFGS pauses while it learns a valley's direction, so it gets more patience.
    max_opaque_setbacks: int = 6
    least_opaque_progress: float = 0.01
    #: The usual safeguards of a backtracking line search.
    line_trials: int = 6
    backtrack_factors: tuple[float, float] = (0.1, 0.5)
    #: A step is lengthened if it promises to be at least so many times too short, and by at most.
    lengthening: tuple[float, float] = (2.0, 4.0)
    #: From just above a printed result's rounding, up to `probe_length`.
    opaque_probe_lengths: tuple[float, float] = (1e-6, 1e-4)
    #: Probes for a gradient, and for a curvature, in units of the posterior's own width.
    opaque_probe_share: float = 0.05
    curvature_probe: float = 0.5
    #: Twice the simulations that each wave may spend on second differences.
    curvature_budget: int = 2000

    # Fits to perturbed data.
    #: Under a likelihood, so that some land nearly four standard deviations out.
    widest_noise: float = 2.2
    #: Those that are so many nats less likely than any seed are dropped.
    perturbed_slack: float = 2.0
    #: Among a few thousand seeds, so that a twentieth of them is more than `unseen_share`.
    copies_per_fit: int = 3
    #: While this share survives, the noise grows so as to fill about three times the volume.
    reaching_survival: float = 0.8
    temperature_growth: float = 2.5
    max_perturbations: int = 4
    #: They start near their optima, so a few steps do. Together they cost about three batches.
    n_perturbed: int = 100
    perturbed_iterations: int = 3
    #: In nats. A seed needs no more accuracy, and under a linear model one step reaches it.
    perturbed_tolerance: float = 0.5

    # Fits across a sheet.
    #: After each pilot, and at about its cost.
    n_profiled: int = 200
    #: They start so many times as far from the centre as the pilot's draws lie.
    profile_stretch: tuple[float, float] = (1.2, 2.2)
    #: In the sheet's standard deviations: the probe, and a step after which one fit is done.
    profile_probe: float = 0.05
    settled_profile: float = 1.0
    profile_iterations: int = 4
    #: Fits that miss by more, relative to the sample's range, would only distort the polynomial.
    profile_slack: float = 0.5
    #: Their weight in a proposal's fit, beside 1 for the sample.
    guide_share: float = 0.15

    # The closest model.
    #: The closest model may lie beyond any of the best few least-squares optima.
    n_minimax_starts: int = 8
    #: The last norm is within about 1% of the largest residual.
    norm_powers: tuple[float, ...] = (4.0, 16.0, 64.0, 256.0)
    norm_iterations: int = 10
    #: Makes `cost_tolerance` about 10⁻⁵ of a residual's standard deviation.
    norm_scale: float = 100.0
    #: Enough offspring for a covariance, and generations to settle within a thousandth.
    offspring_per_dimension: int = 8
    max_generations: int = 40
    max_restarts: int = 3
    closest_tolerance: float = 1e-3

    # Symmetries.
    #: Optima are separate if a coordinate differs by so many of its standard deviations.
    mode_separation: float = 4.0
    #: Tests lie from this share of the way to a prior draw, out to the draw itself.
    n_symmetry_tests: int = 16
    nearest_test: float = 0.02
    #: A map that is off by a tenth of a standard deviation changes a distant cost by this share.
    symmetry_share: float = 0.05
    #: In nats, and in standard deviations: optima are located only so well.
    symmetry_tolerance: float = 0.2
    #: After so many optima that are no copies, the rest are unlikely to be.
    symmetry_attempts: int = 6
    #: All the orders of seven labels.
    max_copies: int = 5040
    #: Spread evenly over the copies, since the prior at a mode is not quite its mass.
    even_copy_share: float = 0.2

    # Modes as components.
    #: More components would slow every sweep, and lighter ones would never be drawn.
    move_modes: int = 16
    least_mode_share: float = 1e-5
    #: The mean of a half-normal law, in standard deviations.
    bound_clearance: float = 0.8
    #: About the standard deviation of a uniform law over one integer's interval.
    index_width: float = 0.25
    #: A fitted mixture lacks a mode where its density is so many nats too low.
    lacking_log_density: float = 2.0
    lacking_share: float = 0.5
    #: Modes get a fit each if they are this few, and this far apart in squared deviations.
    max_charts: int = 8
    apart_distance: float = 40.0
    #: Among more modes, each with this share gets one component of the common fit.
    own_component_share: float = 0.002

    # Tempering.
    #: The share of the effective size that a level keeps. The last may keep `last_step` of that.
    step_share: float = 0.3
    last_step: float = 0.6
    #: Enough, in units of their spread, to remove all but the best of some tied scores.
    largest_step: float = 30.0
    #: A guide has done its work once this share of the particles meets it.
    guided_share: float = 0.5
    #: A level ends once particles keep no more than this correlation with their ancestors.
    memory_goal: float = 0.5
    #: A level that mixes badly is left anyway: the modes rescue a lagging population.
    least_sweeps: int = 4
    sweeps_per_dimension: float = 0.1
    #: A level that mixed worse than this calls for a thorough fit at the next.
    thorough_memory: float = 0.7
    #: Earlier sweeps add little to the choice of the next level, and take memory.
    max_visits: int = 8
    #: The narrowest posterior, relative to the prior, that a lone survivor can grow into.
    finest_blur: float = 1e-6
    #: Rounds of moves at the last level. On the way, there is one more for so many dimensions.
    max_refits: int = 10
    dimensions_per_refit: int = 20
    #: A population still drifts if its log density rises by so many standard errors, or its log
    #: volume by this much beyond sampling noise.
    drift_errors: float = 3.0
    settled_growth: float = 0.05
    #: A search has stalled if so many levels closed under `stall_progress` of the way to the goal.
    stall_levels: int = 3
    stall_progress: float = 0.05
    #: It has also stalled within this share of the best fit's own distance from surviving.
    floor_margin: float = 0.1
    #: A search waits longer where a survivor is known, and on a plateau, where luck must serve.
    known_survivor_patience: int = 3
    plateau_levels: int = 40
    #: Enough for 500 dimensions.
    max_levels: int = 2000

    # Moves.
    #: From a step that forgets 40% of its start, down to one that suits a thin sheet.
    local_steps: tuple[float, ...] = (0.8, 0.4, 0.15)
    #: Differences are scaled by at least this: for a few coordinates, and for all.
    shortest_differences: tuple[float, float] = (0.4, 0.01)
    #: Each kind keeps a small share, so that it is noticed when it starts to work.
    least_move_share: float = 0.03
    #: Kinds are chosen by this power of their merit, which is averaged over about three sweeps.
    move_greed: float = 3.0
    move_memory: float = 0.7
    #: Short moves count for more than their share: they are what keeps particles distinct.
    short_move_power: float = 0.7
    #: Of a proposal that needs no simulation, in simulations.
    proposal_cost: float = 0.2

    # Mixtures.
    move_fit: FitTuning = FitTuning(2000, 100, 8, 0.05, 0.0, 0.08)
    importance_fit: FitTuning = FitTuning(3000, 400, 12, 0.25, 0.3, 0.04)
    #: Under a stochastic simulator, further components would follow its lucky draws.
    noisy_fit: FitTuning = FitTuning(3000, 400, 12, 0.25, 0.3, 0.04, 100.0)
    #: For an ordinary fit, and a thorough one.
    max_components: tuple[int, int] = (12, 40)
    #: A component needs these points, and these for each entry of its covariance.
    points_per_component: int = 20
    points_per_entry: float = 0.75
    #: Beyond so many dimensions, memberships are noisy too, and each entry needs more points.
    costly_dimensions: int = 8
    #: Degrees of freedom: heavy tails in few dimensions, and very heavy for the broad component.
    least_freedom: float = 5.0
    freedom_per_dimension: float = 1.0
    broad_freedom: float = 3.0
    #: The broad component is wider across a sheared sheet, and a little along it.
    shear_stretch: float = 3.0
    broad_stretch: float = 1.25
    #: Shears prefer a column that a plane nearly predicts, since the sheet cannot fold over in it.
    linear_power: float = 0.25
    #: Of the broad share, for one more component in the untransformed coordinates.
    plain_share: float = 0.2
    #: The halo's width in up to `few_dimensions`. Beyond, it keeps the same ratio of volumes.
    halo_width: float = 1.9
    few_dimensions: int = 5
    #: Particles are correlated, and about so many are worth one independent draw.
    particles_per_draw: float = 3.0
    #: Only a band this narrow, with most eigenvalues in it, is taken for noise.
    widest_noise_band: float = 0.6
    least_noise_share: float = 0.7

    # Transforms.
    #: The nats per point that a transform must gain, to be worth its noise and its time.
    least_gain: float = 0.2
    #: The nats per point that each further link of a transform must gain.
    link_cost: float = 0.1
    #: A population presses on a bound within so many of its standard deviations.
    pressing_distance: float = 3.0
    #: A column competes with residuals as a facet, which spans about 1.7 standard deviations.
    column_facet: float = 0.3
    #: A regression needs several points per term, and its time grows as their square.
    points_per_term: int = 5
    max_terms: int = 250
    #: Higher powers swing wildly beyond the points. Splines, in a few columns, do not.
    max_degree: int = 4
    spline_knots: int = 14
    max_spline_columns: int = 3
    #: Beyond these, a polynomial in all columns, and then a scan of all pairs, takes too long.
    max_dense_columns: int = 16
    max_paired_columns: int = 64
    #: A block takes the few products that explain at least this share of a residual.
    products_per_block: int = 3
    least_curved_share: float = 0.1

    # Importance sampling. Efficiencies are effective draws per draw.
    #: Later rounds are dropped only if hopeless, since dropping any biases the evidence a little.
    adaptive_rounds: int = 4
    max_spreadings: int = 2
    max_rounds: int = 6
    #: Above the first, refitting cannot pay. Below the last, replicates are cheaper.
    good_efficiency: float = 0.3
    least_efficiency: float = 0.03
    #: Pilots only teach the next fit. They stop once they cost as much as the sample itself would.
    max_pilots: int = 6
    #: Fewer effective draws of a stochastic simulator show less than its seeds do.
    teaching_size: int = 40
    #: Its pilot needs the first of these shares of the wanted size, and is kept from the second.
    noisy_pilot_shares: tuple[float, float] = (0.04, 0.25)
    #: A pilot draws this share of the wanted size, within the usual limits on a batch.
    pilot_share: float = 0.5
    #: After the first pilots, a thorough fit is due while so few of the live draws are effective.
    rough_pilots: int = 2
    uneven_efficiency: float = 0.2
    #: Below these, the next fit is thorough, and its seeds are moved again first.
    thorough_efficiency: float = 0.035
    poor_efficiency: float = 0.015
    #: In units of the usual batch: the limit on a round's first, and those on its later ones.
    largest_first_batch: int = 3
    batches: tuple[float, float] = (0.1, 4.0)
    #: Each aims a little beyond the wanted size, so that few more are needed.
    overshoot: float = 1.02
    #: Fewer effective draws give no variance at all.
    least_effective: int = 10
    #: The largest weight's share of the variance, below which the weights' tail does not matter.
    max_dominance: float = 0.02
    #: The limit of Vehtari et al., "Pareto smoothed importance sampling" (2024).
    max_pareto_k: float = 0.7
    #: A region is unseen if it would get under one draw for each so many that it is due, and its
    #: weight is at least this many times the mean.
    unseen_draws: float = 30.0
    least_unseen_weight: float = 100.0
    #: The prior bounds every weight of a falsifier, and finds any mode of large volume.
    least_prior_share: float = 0.02
    #: So far below every seed's log prior, a draw could matter only by a fit that no search saw.
    negligible_log_prior: float = 100.0
    #: A power of 1 would minimise the variance, were the weights not noisy.
    thinness_power: float = 0.7
    #: Weights for a fit are flattened, by steps, until they keep this share of the effective size.
    flattening: float = 0.8
    least_fit_share: float = 0.15

    # Replicates.
    #: Enough for a standard error, with hundreds of particles each.
    n_replicates: int = 16
    replicate_particles: int = 4
    #: Their evidence counts, so their levels are closer and mix better than the search's.
    replicate_step_share: float = 0.75
    replicate_memory: float = 0.55
    replicate_sweeps: float = 3.0
    #: The standard error to reach in up to 20 dimensions. It grows in proportion beyond.
    replicate_se: float = 0.1
    #: Replicates do not reach seeds whose log weight is so far above the seeds' median.
    unreachable_log_weight: float = 10.0
    #: Each attempt mixes longer, and must agree with another within so many standard errors.
    replicate_attempts: int = 4
    replicate_agreement: float = 3.0


TUNING = Tuning()
