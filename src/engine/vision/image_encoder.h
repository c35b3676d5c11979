// Turns images into rows on a thread of its own, one at a time, and loads the tower for the first. It keeps the newest
// rows in memory, and all of them in the cache on disk, for a prompt that changes before an image that it has had.
// Only the engine's thread calls it.
#pragma once

#include "engine/job_request.h"
#include "engine/vision/vision_setup.h"

typedef struct ImageEncoder ImageEncoder;
typedef struct Encoding Encoding; // one image's rows, or the wait for them

typedef struct {
    BackendOptions backend; // of one device
    size_t tower_bytes;     // that the plan has set aside there
    bool keeps_nothing;
    Store *store; // may be NULL
    const char *arithmetic_id;
    const char *name;            // with a store: what its listing calls the model
    Key root;                    // of the rows' records
    void (*wake)(void *context); // called when an encoding has ended, or has made room
    void *context;
} ImageEncoderOptions;

size_t image_encoder_host_bytes(const TowerInfo *tower, const ModelInfo *model); // the most that it holds

// Takes over the setup's files. `model` must outlive it.
ImageEncoder *image_encoder_start(VisionSetup *setup, const ModelInfo *model, const ImageEncoderOptions *options,
                                  Error *error);
void image_encoder_stop(ImageEncoder *encoder); // once every encoding is released; takes NULL

typedef struct {
    Key key; // of all that decides its rows, in its scope
    ImageLayout layout;
    ImageSource *source;
    StoreEpoch epoch; // in which its request began
} ImageRequest;

// Fails with STATUS_BUSY while other encodings hold all the room.
Encoding *encoding_hold(ImageEncoder *encoder, const ImageRequest *request, Error *error);
void encoding_release(ImageEncoder *encoder, Encoding *encoding);

// `*rows` is NULL until they are ready, and then stays valid while the encoding is held. `source` is the holder's own,
// which stands in if the request that first brought the image has ended and taken its file along.
bool encoding_poll(ImageEncoder *encoder, Encoding *encoding, ImageSource *source, const float **rows, Error *error);
