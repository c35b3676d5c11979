// How kernels ask the CPU for work in the middle of a step, without the step's commands ending there. A kernel posts a
// request in pinned memory, others go on with the device's share, and a last one waits for the answer.
//
// Invariants:
// 1. Requests are numbered, and one is posted only once the one before it has been answered.
// 2. The device writes a request and its inputs before `posted`, and the host writes its results before `answered`.
#pragma once

#include "backend/share.h"

enum {
    MAIL_ROWS_MAX = 64, // of a step in which the CPU helps
    MAIL_LINE_BYTES = 128,
};

// Each has shares of its own.
typedef enum { MAIL_MATMUL, MAIL_EXPERTS, MAIL_KINDS } MailKind;

// The host's description of some work. A back end's own type begins with this one, and kernels only pass its address
// on.
typedef struct MailTask {
    MailKind kind;
    size_t (*run)(const struct MailTask *task, int row_count, int share); // returns the bytes of weights that it read
} MailTask;

// In pinned memory. What the two sides write lies in different cache lines.
typedef struct {
    struct MailRequest {
        const MailTask *task;
        int row_count;
        int share; // as the device read it
    } request;
    uint32_t posted;
    __attribute__((aligned(MAIL_LINE_BYTES))) uint32_t answered;
    // The CPU's, of the weights in RAM, by the step's rows. The link carries the rest to the device.
    __attribute__((aligned(MAIL_LINE_BYTES))) int shares[MAIL_KINDS][MAIL_ROWS_MAX + 1];
} Mailbox;

// What the kernels keep on the device about the last request. It starts as zeros.
typedef struct {
    uint32_t serial;
    int share;
    int remainder; // of the experts that the CPU was due, in parts of WHOLE_SHARE
} Exchange;
