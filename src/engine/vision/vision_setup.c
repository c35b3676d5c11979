#include "engine/vision/vision_setup.h"

#include "hub/mmproj.h"

// The model's digest names the tower in its files, so they must be the very files that the model is read from.
static bool reopen(VisionSetup *setup, const Checkpoint *checkpoint, Error *error) {
    setup->files = checkpoint_open(checkpoint_path(checkpoint), error);
    if (!setup->files) return false;
    bool is_same = checkpoint_file_count(setup->files) == checkpoint_file_count(checkpoint);
    for (size_t i = 0; is_same && i < checkpoint_file_count(checkpoint); i++)
        is_same = memcmp(checkpoint_file_stamp(setup->files, i), checkpoint_file_stamp(checkpoint, i),
                         sizeof(FileStamp)) == 0;
    return is_same || FAIL(error, STATUS_IO, "%s has changed since it was opened; load the model again",
                           checkpoint_path(checkpoint));
}

static bool open_mmproj(VisionSetup *setup, const char *path, Error *error) {
    setup->files = checkpoint_open(path, error);
    return setup->files && (checkpoint_gguf(setup->files) ||
                            FAIL(error, STATUS_INVALID, "%s: this is no mmproj file, since it is no GGUF", path));
}

bool vision_setup_open(VisionSetup *setup, const Checkpoint *checkpoint, const ModelInfo *model,
                       const EngineOptions *options, Error *error) {
    const VisionOptions *vision = &options->vision;
    *setup = (VisionSetup){.options = {vision->image_tokens, options->quantization}};
    if (vision->is_off) return true;
    if (vision->image_tokens < 0 || vision->image_tokens > IMAGE_TOKENS_MAX)
        return FAIL(error, STATUS_INVALID, "--image-tokens must be from 1 to %d", IMAGE_TOKENS_MAX);
    Arena arena = {0};
    const char *mmproj = vision->mmproj;
    if (!mmproj && model->tower && checkpoint_gguf(checkpoint))
        mmproj = mmproj_find(&arena, checkpoint_path(checkpoint));
    if (!mmproj && tower_is_in(checkpoint, model)) setup->borrowed = checkpoint;
    bool is_open = mmproj ? open_mmproj(setup, mmproj, &setup->problem) : setup->borrowed != NULL;
    arena_free(&arena);
    if (is_open && vision_setup_limit(setup, model, vision->image_tokens, &setup->problem)) return true;
    vision_setup_close(setup);
    if (!vision->mmproj || (is_open && setup->problem.status == STATUS_UNSUPPORTED)) return true;
    *error = setup->problem;
    return false;
}

bool vision_setup_limit(VisionSetup *setup, const ModelInfo *model, int most_tokens, Error *error) {
    setup->options.most_tokens = most_tokens;
    return tower_describe(setup->borrowed ? setup->borrowed : setup->files, model, setup->options, &setup->info, error);
}

bool vision_setup_keep_files(VisionSetup *setup, Error *error) {
    return !setup->info.vision.kind || !setup->borrowed || reopen(setup, setup->borrowed, error);
}

void vision_setup_close(VisionSetup *setup) {
    checkpoint_close(setup->files);
    *setup = (VisionSetup){.problem = setup->problem};
}
