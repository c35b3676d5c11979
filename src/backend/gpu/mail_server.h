// The thread that answers a mailbox. It makes no call to the driver, so a kernel that waits for it can hold up neither
// a launch nor the loading of another kernel for good.
//
// It also sets the shares, so that the CPU and the link end together: it times each of its answers, and the link once.
#pragma once

#include "backend/gpu/gpu.h"
#include "backend/gpu/mailbox.h"

typedef struct {
    struct MailThread *thread; // NULL unless it has been started
    GpuMemory mailbox;         // pinned
    GpuMemory exchange;
} MailServer;

// `fixed_share` is as in BackendOptions.
bool mail_server_start(MailServer *server, Gpu *gpu, int fixed_share, Error *error);

// These do nothing unless it has been started. It is open during a step, and is closed once none of the step's work
// runs.
void mail_server_open(MailServer *server);
void mail_server_close(MailServer *server);
void mail_server_stop(MailServer *server);
