// The device's side of backend/gpu/mailbox.h.
#pragma once

#include "backend/gpu/mailbox.h"

__device__ __forceinline__ int mail_read_share(const Mailbox *mailbox, MailKind kind, int row_count) {
    return *(const volatile int *)&mailbox->shares[kind][row_count];
}

// By one thread, once all that the task reads has been written.
__device__ __forceinline__ void mail_post(Exchange *exchange, Mailbox *mailbox, const MailTask *task, int row_count,
                                          int share) {
    uint32_t serial = __ldcg(&exchange->serial) + 1;
    exchange->serial = serial;
    mailbox->request = {task, row_count, share};
    __threadfence_system();
    *(volatile uint32_t *)&mailbox->posted = serial;
}

// By a whole block.
__device__ __forceinline__ void mail_await(const Exchange *exchange, Mailbox *mailbox) {
    if (threadIdx.x == 0) {
        uint32_t serial = __ldcg(&exchange->serial);
        while (*(volatile uint32_t *)&mailbox->answered != serial) continue;
        __threadfence_system();
    }
    __syncthreads();
}
