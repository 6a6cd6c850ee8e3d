"""Every tuned number, each with its reason. None depends on the device."""

from dataclasses import dataclass

MOST_FEATURES = 5120
"""A wider layer's inputs are split into parts, and the covariance between parts is ignored: it would not fit."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Pass `settings=Settings(name=value)` to change one. `benchmarks/ablation.py` measures what each is worth."""

    # Samples
    held_out_samples: int = 128
    """At most, and at most a tenth: they are lost to the fit."""
    calibration_samples: int = 192
    trial_samples: int = 128
    """Both stages need a backward pass, and only rank the moves."""
    light_macs: float = 6e8
    """A lighter model has little to spare and is quick to run, so its moves are scored on twice the samples."""
    rows_for_an_image: int = 16
    """A sample that gives each layer only one row is cheap, and tells this much less than an image does."""
    fit_macs: float = 2.5e12
    least_fit_samples: int = 600
    """Further samples add little, so a costly model is fitted on only as many as `fit_macs` pay for."""
    all_rows_macs: float = 2e9
    """A costlier model gives fewer rows, down to half: rows of other samples are worth more than more of the same."""
    mirror: bool = True
    """Too few images are made up with their mirror images."""

    few_held_out: int = 20
    """With fewer, one sample moves the agreement by more than five points, and the report says so."""

    # Tasks
    top_probability: float = 0.5
    """The probe softens class scores until the best has about this much, so that the runners-up count as well."""
    plausible_classes: int = 5
    """The expected drop trusts a classifier to have the right class among so many, as ImageNet's top-5 does."""
    distillation_temperature: float = 4.0
    """Hinton et al.'s usual choice."""
    box_precision: float = 8.0
    """Moving a box by its size over this costs as much as a nat of its score. That takes its IoU to about 0.75."""
    detection_scale: float = 300.0
    """About what a detector's divergence would be if its logits were all error, so that other outputs compare."""
    box_error: float = 0.09
    """How far a true box's sides lie from a detector's, over its size. This gives COCO's usual mAP of 0.6 mAP50."""
    by_product_weight: float = 0.01
    """Of an output that another is computed from, such as a hidden state. It is seldom read, but must not be ruined."""
    token_weight: float = 0.25
    """Of the tokens or maps that an embedding is pooled from, which dense tasks do read."""

    # Screening
    screen: bool = True
    """Without it, no data is refused for being blank, noise, near-duplicates or of the wrong scale."""
    scene_correlation: float = 0.7
    """Between the detail of two images of one scene. Aligned faces and scans stay below it."""
    least_variation: float = 0.03
    """Of the contrast. Images that differ from their mean by more at most pixels are compared without that mean."""
    copy_distance: float = 0.1
    """As a share of an image's contrast. So near a copy adds nothing, but makes the refit trust the data more."""
    least_scenes: int = 16
    """With fewer, the refit learns the scenes by heart."""
    familiar_shift: float = 0.04
    """In variances: on training data, most norms' inputs are this near their stored means. One photograph gives 0.2."""
    most_scaling: float = 10
    most_dimming: float = 30
    """Against what the first norm expects. Night photographs are 5 times dimmer, and a mistaken range 50 to 255."""
    noise_correlation: float = 0.15
    """Between neighbouring pixels. Even 8×8 digits, or photographs under heavy noise, have over 0.3."""
    better_match: float = 0.8
    filter_correlation: float = 0.2
    """Between neighbouring weights of a first layer. Those of trained networks have 0.25 to 0.6."""

    # Scoring
    calibration_rows: int = 12_000
    """A few for each feature of the widest usual layer."""
    importance_floor: float = 0.05
    """Rows are drawn by their gradient plus this share of the mean, since one probe misses some that matter."""
    sensitivity_ridge: float = 0.3
    """S comes from few gradients, so it is drawn towards its diagonal."""
    copy_share: float = 1e-3
    """A feature that differs from another by less of its energy is a copy. Neighbouring pixels differ by far more."""
    elimination_rounds: int = 16
    """Units go a few at a time and the rest are rescored, since two copies of a channel both score near zero."""
    trial_shares: tuple[float, ...] = (0.15, 0.4, 0.75)
    """Each trial keeps this share of the cost that its move acts on. A harmless cut says little about a deeper one."""
    depth_factor: float = 0.27
    """After the refit, an error in the first layer costs this share of what the same error does in the last."""
    merging_factor: float = 0.5
    """For a loss that was measured on the whole model. The other moves' losses add up to about half of that."""
    resolution_factor: float = 0.3
    """Less again, since a model errs in other places on a smaller image more than it errs more."""
    detector_resolution_factor: float = 0.16
    """The losses of a detector's other moves add up to only a sixth of what is then measured."""
    block_factor: float = 2.0
    """A block's mean goes with it, and its removal is too large an error for the first order to hold."""
    gauge_samples: int = 64
    merging_samples: int = 32
    """For moves that are scored by running a changed model, and for choosing where tokens are merged."""
    merging_overhead: float = 2.0
    """A merge takes about this many times as long as its MACs would, which keeps the merges few."""
    macs_for_a_value: float = 32
    """Writing a value and reading it back takes about as long as this many multiply-accumulates."""

    # Refitting
    refit: bool = True
    """Without it, the weights that stay keep their values."""
    fit_rows: int = 48_000
    usual_weights: int = 250_000
    """Error falls as features / rows, and time rises as weights · rows, so larger layers get somewhat fewer."""
    ridge: float = 0.02
    ridge_for_few_rows: float = 0.3
    """Shares of G's diagonal, so that no scale matters. The second counts for each feature, over the rows."""
    sample_ridge: float = 8.0
    sample_ridge_for_factors: float = 0.4
    """For each feature, over the independent rows: a sample's positions err alike, so a fit could learn it by heart."""
    slight_cut: float = 0.05
    """Losing this share of its inputs halves a layer's `sample_ridge`, since it then has a reason to move."""
    noisy_share: float = 0.25
    """`sample_ridge` fades where the inputs leave less of the error unexplained than this."""
    exact_share: float = 0.02
    """Where a fit leaves less of the error than this, most of that is the ridge's own doing, so all of it fades."""
    activation_steps: int = 2
    activation_step_length: float = 2.0
    """An activation passes about half of an error, so a step through it is twice as long. More gain nothing."""
    auxiliary_samples: int = 128
    """For layers that run more than once or only in training, which need a pass of their own."""
    norm_samples: int = 64
    """BatchNorm's statistics only matter to further training, which soon replaces them."""

    # Int8
    for_int8: bool = False
    """Widths, ranks and the times of layers are those of integer kernels on the CPU. `int8=True` sets it."""
    int8_everywhere: bool = False
    """Every layer that has an integer kernel uses it, whatever that loses. Nothing is timed, so results repeat."""
    int8_price: float = 0.5
    """A predicted loss of 0.01 must save half a percent of the float file's time."""
    int8_worthwhile: float = 0.97
    int8_timing_seconds: float = 0.3
    """A file that is not measured to take at most this share of the float one's time stays in float."""
    int8_passes_for_layout: float = 2.5
    """Between float and integer convolutions a tensor is also reordered, which makes converting this much dearer."""
    int8_gate_time: float = 0.2
    """The share of the time that it would take to scale every tensor by channel."""
    int8_samples: int = 96
    """Each costs a forward and a backward pass, and two passes of the refit."""
    int8_clipped_together: float = 10
    int8_tail: float = 2
    """Clipping a channel's peak clips this many values, and the share of its span that is cut to this power."""
    int8_unevenness: float = 0.5
    """Evening out channels stops at this much more loss than the least, since a channel at its full range clips."""
    int8_gains_from_one_in: int = 2
    """Channels that were scaled to fit all the samples clip on new ones, which cost ResNet-50 most of its loss."""
    int8_rows: int = 250
    """Times the square root of a layer's features."""
    int8_checked_rows: float = 0.2
    """These judge how much of a layer's refit to keep. Keeping all of it doubled DeiT's divergence."""
    int8_ridge: float = 0.001
    int8_ridge_for_few_rows: float = 0.5
    int8_ridge_floor: float = 0.01
    """As `ridge` and `ridge_for_few_rows`. An input that calibration hardly saw counts as this share of the mean."""

    # Timing
    close_enough: float = 0.95
    timing_tries: int = 5
    """A model this close under its time budget is not worth another try."""
    crowded_power: float = 0.7
    """Several threads have more fixed cost than the one that is timed on a busy machine, so less is trusted."""

    # Staying within a drop
    held_out_for_a_drop: int = 400
    """At most, and at most a third. That resolves a classifier's drop to about half a point."""
    drop_margin: float = 0.7
    """In points: how far beyond `max_drop` a standard error may reach. The estimate's bias takes the rest of one."""
    first_attempt: float = 0.6
    """The share of the MACs at which the search starts, near where most models lose a point or two."""
    attempts: int = 3
    drop_aim: float = 0.9
    least_gain: float = 0.04
    """Each try costs a refit, so it aims a little short, and is not made for a smaller saving than this."""

    # Recovering
    recovery_rate: float = 1e-4
    """As `fine_tuning_rate`, but lower, since there are few samples and the norms do not adapt."""
    least_crop: float = 0.35
    """Of an image's area."""

    # Growing
    prior_gain: float = 0.05
    """What a layer gains, over its width, from a unit that the data says nothing about."""
    relay_lift: float = 3.0
    """A relayed value sits this many deviations above zero, where an activation passes it unchanged."""
    new_unit_spread: float = 0.3
    """New units vary less than old ones, so that an optimiser's first steps on them do not jolt the model."""
    new_unit_spread_for_muon: float = 1
    """`learn`'s own optimiser takes bounded steps, and is slow to raise a faint unit."""
    connecting_rounds: int = 6
    growth_rows: int = 12_000
    """A few for each feature of the widest usual layer."""
    light_growth_macs: float = 5e9
    least_growth_samples: int = 96
    """If a pass over the data costs more MACs, there is one round, on an eighth of it. Training does more
    with the time than further rounds would."""

    # Training
    deleterious: float = 0.1
    """λ of the paper's Eq. 45, as a share of the mean DiLOSS."""
    exchanged: float = 0.1
    """The share of a model that a structural step prunes in order to grow it again."""
    structural_share: float = 0.12
    """Of a run's time, since structural steps take it from training."""
    first_regrowth: float = 0.125
    """CHEX's δ. Hou et al.'s 0.3 costs more time than it wins back in a run of minutes."""
    warm_up_steps: int = 50
    warm_up_share: float = 0.05
    """The rate rises for the shorter of these, while the optimiser's averages fill."""
    highest_rate: float = 0.12
    fine_tuning_rate: float = 2.5e-4
    """A trained model can only be shaken as hard as it has time to settle: this, times the cube root of the steps."""
    deep_cut: float = 0.45
    """With less than this share of its MACs, a model needs a higher rate, and is no teacher for itself."""
    deep_cut_steps: int = 3
    deep_cut_share: float = 0.15
    """Such a cut is made in so many steps, if they fit in this share of the run."""
    memorised_accuracy: float = 99.7
    memorised_samples: int = 500
    memorised_points: float = 2
    """An original that scores so much on so many validation samples was probably trained on them. A cut keeps what it
    learnt by heart and training does not, so an untrained cut must then lead by this many points."""
    teacher_share: float = 0.5
    outgrown: float = 0.8
    """The teacher is dropped once the model's validation loss is this far below its own."""
