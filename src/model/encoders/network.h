// What an encoder's family provides, and what it is given. The layers run on the back end. Pooling and a
// reranker's head are a few sums for each row or input, so the host computes them in a call of the program.
#pragma once

#include "model/blocks/blocks.h"
#include "model/config/family.h"
#include "model/encoders/encoder.h"

typedef enum { POOLING_MEAN = 1, POOLING_FIRST, POOLING_LAST, POOLING_RANK } Pooling; // as GGUF numbers them

typedef struct {
    const Family *settings; // its names, and how its config is read
    Pooling usual_pooling;  // where an embedding model's files name none
    Pooling ranking_pooling;
    void (*load)(Encoder *encoder, Loader *loader); // a failure is left in the loader
    Forward *forward;                               // takes the Encoder as its model
} EncoderFamily;

struct Encoder {
    const EncoderFamily *family;
    Config config;
    ModelInfo info;
    Pooling pooling;
    Arena arena;
    Backend *backend;
    Workload workload;

    // The family's load sets these. The host's tables are NULL where the model has none, or is only described.
    Rows *residual;
    const void *network;
    RowLookup positions; // the table has the token types, and then any learned positions; NULL if it would be empty
    int type_count, first_position; // the latter is an entry of the table, or negative if positions are not learned
    struct {
        const float *dense, *dense_bias; // of a layer with tanh, before the output
        const float *output, *bias;      // [hidden size] and [1]
    } head;

    // Of the step that runs.
    const EncoderInput *inputs;
    int input_count;
};

float *load_host_floats(Loader *loader, TensorName name, int rows, int columns); // kept in the arena

// The first comes before any work of a device, which would have to be waited for.
void encoder_find_positions(const Encoder *encoder, Pass *pass);
void encoder_add_positions(const Encoder *encoder, Pass *pass);        // and the types, to the residual
void encoder_end_layer(const Encoder *encoder, Pass *pass, int layer); // now and then, lets other models have the GPU
void encoder_pool(const Encoder *encoder, Pass *pass);                 // turns the residual into each input's result
