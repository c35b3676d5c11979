#include "engine/load/choices.h"

#include "engine/placement/placement_history.h"
#include "engine/schedule/batch.h"
#include "engine/vision/image_encoder.h"

enum {
    DEFAULT_PARALLEL = 8,
    CPU_SAMPLES_WITH_DRAFTS = 24, // past this many rows a CPU is bound by arithmetic, and drafts gain nothing
    EXPERT_CHUNK_MIN = 512,       // each expert gets only a few of a chunk's rows
    STREAMING_CHUNK_MIN = 1024,   // a chunk reads nearly every expert
    // So many rows take as long to compute as their weights take to cross the link, or nearly.
    LINK_CHUNK_MIN = 2048,
    LINK_EXPERT_CHUNK_MIN = 4096,
    QUICK_DEVICE_ROWS = 2048,    // a device that prefers fewer would take too long over a mixture's long chunk
    INT8_CHUNK_MIN = 1536,       // whole blocks of its gemm's 96 rows, and enough of them to fill a card's last wave
    SMALLER_IMAGE_TOKENS = 1024, // where memory is short
};

static bool choose_limits(EngineInfo *info, const EngineOptions *options, Error *error) {
    ModelInfo *model = &info->model;
    info->kv_type = options->backend.kv_type;
    model->kv_bytes_per_token = (size_t)model->attention_layers * 2 * (size_t)model->kv_heads *
                                    kv_vector_bytes(info->kv_type, model->head_size) +
                                model->index.bytes_per_token;
    info->context = options->context ? options->context : info->model.context;
    info->parallel = options->parallel ? options->parallel : DEFAULT_PARALLEL;
    if (info->context < 2 || info->context > info->model.context)
        return FAIL(error, STATUS_INVALID, "--context must be from 2 to this model's %d; --yarn can stretch that",
                    info->model.context);
    if (info->parallel < 1 || info->parallel > ENGINE_PARALLEL_MAX)
        return FAIL(error, STATUS_INVALID, "--parallel must be from 1 to %d", ENGINE_PARALLEL_MAX);
    if (options->prefill_chunk < 0 || options->prefill_chunk > ENGINE_CHUNK_MAX)
        return FAIL(error, STATUS_INVALID, "--prefill-chunk must be from 1 to %d", ENGINE_CHUNK_MAX);
    return true;
}

static const DeviceFacts *pacer(const Devices *devices, Pace pace) {
    return &devices->items[pace == PACE_GPU || pace == PACE_LINK ? 0 : devices->count - 1];
}

static int chunk_for(const EngineInfo *info, const EngineOptions *options, const Devices *devices, Pace pace) {
    if (options->prefill_chunk) return options->prefill_chunk;
    int least = pace == PACE_DISK ? STREAMING_CHUNK_MIN : info->model.experts.layers ? EXPERT_CHUNK_MIN : 0;
    if (pace == PACE_LINK) least = info->model.experts.layers ? LINK_EXPERT_CHUNK_MIN : LINK_CHUNK_MIN;
    const DeviceFacts *device = pacer(devices, pace);
    Arithmetic arithmetic = options->place.arithmetic;
    if (device->has_int8 && (arithmetic == ARITHMETIC_AUTO ? device->prefers_int8 : arithmetic == ARITHMETIC_INT8))
        least = MAX(least, INT8_CHUNK_MIN);
    return MAX(device->preferred_rows, least);
}

// A step has room for the drafts' rows beside a whole chunk, and for one row of every job however small the chunk is.
// Those may come with a whole image, where its rows see each other.
static ModelLimits step_limits(const EngineInfo *info, const EngineOptions *options, bool has_drafts,
                               const Devices *devices, Pace pace) {
    int with_drafts = pacer(devices, pace)->is_device ? MAX(COPY_DRAFTS_MAX + 1, SAMPLES_PER_STREAM * info->parallel)
                                                      : MAX(CPU_SAMPLES_WITH_DRAFTS, options->draft.width + 1);
    int samples = has_drafts ? MAX(info->parallel, with_drafts) : info->parallel;
    int image = info->vision.sees_whole_images ? info->vision.most_tokens : 0;
    int rows = MAX(chunk_for(info, options, devices, pace), info->parallel + image);
    return (ModelLimits){.max_rows = rows + (has_drafts ? samples : 0),
                         .max_spans = info->parallel,
                         .max_samples = samples,
                         .max_positions = info->context,
                         .sees = info->vision.kind != TOWER_NONE,
                         .quantization = options->quantization,
                         .yarn = options->yarn};
}

// A flag that gives work to the CPU adds it to the devices.
static bool find_devices(const EngineOptions *options, bool wants_all, Devices *devices, Error *error) {
    if (!devices_probe(&options->backend, wants_all, devices, error)) return false;
    const DeviceFacts *first = devices->items, *last = first + devices->count - 1;
    if (options->place.gpu_layers && first->is_device && first->proportion != NO_PROPORTION)
        return FAIL(error, STATUS_INVALID, "--gpu-layers and the proportions in --device both divide the layers");
    return !last->is_device || !place_needs_cpu(&options->place) || devices_add_cpu(&options->backend, devices, error);
}

// Asked for by name, a lossy arithmetic is either used or refused, since replies would not show that it was ignored.
static bool check_fp8(const EngineOptions *options, const ModelInfo *model, const Devices *devices, Error *error) {
    if (options->place.arithmetic != ARITHMETIC_FP8) return true;
    if (!model->has_fp8_projections)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "--arithmetic fp8 needs an FP8 checkpoint with a scale for each matrix, each output or each block "
                    "of 128 by 128");
    for (const DeviceFacts *device = devices->items; device < devices->items + devices->count; device++)
        if (!device->has_fp8 && (device->is_device || device == devices->items))
            return FAIL(error, STATUS_UNSUPPORTED,
                        "--arithmetic fp8 needs CUDA's Hopper kernels, as on an H100 or H200, and %s does not run them",
                        device->name);
    return true;
}

static void place_once(const EngineOptions *options, bool has_disk, const EngineInfo *info, const ModelInfo *model,
                       bool has_drafts, LoadChoices *choices) {
    PlaceProblem problem = {.info = model,
                            .devices = choices->devices,
                            .options = options->place,
                            .limits = options->memory,
                            .has_disk = has_disk,
                            .context = options->context};
    if (!problem.devices.items[0].is_device) problem.options.gpu_layers = 0;
    const ScorerSource *scorer = &choices->scorer;
    const TowerInfo *tower = &choices->vision.info;
    const DeviceFacts *first = problem.devices.items;
    for (Pace pace = 0; pace < PACE_COUNT; pace++) {
        problem.steps[pace] = step_limits(info, options, has_drafts, &problem.devices, pace);
        if (scorer->checkpoint)
            problem.steps[pace].scorer_bytes =
                sizes_estimate_scorer(&scorer->info, problem.devices.items, scorer->context);
        if (!info->vision.kind) continue;
        problem.steps[pace].tower_bytes = sizes_estimate_tower(tower, first);
        problem.steps[pace].image_bytes =
            image_encoder_host_bytes(tower, model) + (first->is_device ? tower->passing_bytes : 0);
    }
    choices->placed = place_as_before(&problem, has_disk ? options->store : NULL, options->name);
    choices->limits = problem.steps[choices->placed.pace];
    choices->limits.placement = choices->placed.sizes.placement;
    choices->chunk = chunk_for(info, options, &problem.devices, choices->placed.pace);
}

// A model that turns out not to be in int8 has no use for that arithmetic's longer chunks.
static void place(const EngineOptions *options, bool has_disk, const EngineInfo *info, const ModelInfo *model,
                  bool has_drafts, LoadChoices *choices) {
    place_once(options, has_disk, info, model, has_drafts, choices);
    if (options->place.arithmetic != ARITHMETIC_AUTO || choices->placed.sizes.placement.is_int8) return;
    EngineOptions in_f16 = *options;
    in_f16.place.arithmetic = ARITHMETIC_F16;
    if (chunk_for(info, &in_f16, &choices->devices, choices->placed.pace) != choices->chunk)
        place_once(&in_f16, has_disk, info, model, has_drafts, choices);
}

// Whether the model streams nothing, and is all on GPUs or all on the CPU.
static bool stays_in_place(const ModelSizes *sizes) {
    return !sizes->placement.streamed_layers && !sizes->placement.spilled_share &&
           sizes->parts[sizes->part_count - 1].device.is_device == sizes->on_device;
}

// A drafter that nobody asked for must not push weights off their device, change the arithmetic, nor take half of the
// context.
static bool costs_too_much(const PlacedModel *with, const PlacedModel *without, int context) {
    if (!without->longest_context) return false;
    if (with->sizes.placement.is_int8 && !without->sizes.placement.is_int8) return true;
    if (stays_in_place(&without->sizes) != stays_in_place(&with->sizes)) return stays_in_place(&without->sizes);
    return MIN(with->longest_context, context) <= MIN(without->longest_context, context) / 2;
}

// A tower that is not free takes smaller images, and is left out if it still costs too much. --image-tokens insists.
static bool add_tower(const Checkpoint *checkpoint, const EngineOptions *options, bool has_disk, EngineInfo *info,
                      bool has_drafts, LoadChoices *choices, Error *error) {
    VisionSetup *vision = &choices->vision;
    if (!vision_setup_open(vision, checkpoint, &info->model, options, error)) return false;
    if (vision->problem.status) choices->tower_note = tower_note_unusable(&vision->problem);
    const PlacedModel without = choices->placed;
    for (bool has_smaller_images = false; vision->info.vision.kind; has_smaller_images = true) {
        info->vision = vision->info.vision;
        place(options, has_disk, info, &info->model, has_drafts, choices);
        TowerCost cost = tower_cost(&choices->placed, &without, info->context, info->vision.most_tokens);
        bool can_shrink = info->vision.most_tokens > SMALLER_IMAGE_TOKENS;
        if (options->vision.image_tokens || (can_shrink ? tower_is_free(&cost) : tower_is_affordable(&cost))) {
            choices->tower_note = tower_note_kept(&cost, has_smaller_images);
            return true;
        }
        if (can_shrink) {
            if (!vision_setup_limit(vision, &info->model, SMALLER_IMAGE_TOKENS, error)) return false;
            continue;
        }
        choices->tower_note = tower_note_too_dear(&cost);
        vision_setup_close(vision);
        info->vision = vision->info.vision;
        place(options, has_disk, info, &info->model, has_drafts, choices);
    }
    return true;
}

ModelSizes choices_sizes_now(const LoadChoices *choices) {
    const Devices *devices = &choices->devices;
    ModelSizes sizes = choices->placed.sizes;
    for (PartSizes *part = sizes.parts; part < sizes.parts + sizes.part_count; part++)
        for (const DeviceFacts *device = devices->items; device < devices->items + devices->count; device++)
            if (strcmp(device->name, part->device.name) == 0) part->device.available = device->available;
    return sizes;
}

// An expert of a long chunk has enough rows to fill the tensor cores. A window's ring would grow with the chunk, for
// every stream.
void choose_long_chunks(const EngineOptions *options, bool has_disk, EngineInfo *info, const DraftSetup *drafts,
                        LoadChoices *choices) {
    const DeviceFacts *first = choices->devices.items;
    if (options->prefill_chunk || !info->model.experts.layers || info->model.window.size || !first->is_device ||
        first->kind->is_portable || first->preferred_rows < QUICK_DEVICE_ROWS)
        return;
    EngineOptions with_long_chunks = *options;
    with_long_chunks.prefill_chunk = ENGINE_CHUNK_MAX;
    LoadChoices longer = *choices;
    place(&with_long_chunks, has_disk, info, &info->model, draft_setup_has_drafts(drafts), &longer);
    const ModelSizes before = choices_sizes_now(choices), *after = &longer.placed.sizes;
    if (!after->on_device || !place_is_whole(&before) || !place_is_whole(after) ||
        !plan_can_spare(&before, has_disk, options->memory, info->context, after->scratch - before.scratch))
        return;
    *choices = longer;
    info->prefill_chunk = choices->chunk;
}

bool choose_load(const Checkpoint *checkpoint, const EngineOptions *options, bool has_disk, EngineInfo *info,
                 DraftSetup *drafts, LoadChoices *choices, Error *error) {
    *choices = (LoadChoices){0};
    if (!draft_setup_open(drafts, checkpoint, options, &info->model, error) || !choose_limits(info, options, error) ||
        !find_devices(options, false, &choices->devices, error))
        return false;
    if (options->sparse.scorer && !scorer_source_open(&choices->scorer, options, &info->model, info->context, error))
        return false;
    bool has_drafts = draft_setup_has_drafts(drafts);
    place(options, has_disk, info, &info->model, has_drafts, choices);
    if (choices->devices.is_partial && !(place_is_whole(&choices->placed.sizes) && choices->placed.sizes.on_device)) {
        if (!find_devices(options, true, &choices->devices, error)) return false;
        place(options, has_disk, info, &info->model, has_drafts, choices);
    }
    if (!check_fp8(options, &info->model, &choices->devices, error)) return false;
    if (drafts->is_optional && draft_setup_source(drafts)) {
        ModelInfo bare = info->model;
        bare.drafter = (DrafterInfo){0};
        LoadChoices without = *choices;
        place(options, has_disk, info, &bare, has_drafts, &without);
        if (costs_too_much(&choices->placed, &without.placed, info->context)) {
            draft_setup_close(drafts);
            info->model = bare;
            *choices = without;
            choices->dropped_drafter = true;
        }
    }
    if (!add_tower(checkpoint, options, has_disk, info, has_drafts, choices, error)) return false;
    info->prefill_chunk = choices->chunk;
    return true;
}

void choices_close(LoadChoices *choices) {
    scorer_source_close(&choices->scorer);
    vision_setup_close(&choices->vision);
}
