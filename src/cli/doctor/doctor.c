#include "backend/bandwidth.h"
#include "base/log.h"
#include "base/os/file.h"
#include "base/os/host.h"
#include "base/os/user_folder.h"
#include "cli/doctor/exactness.h"
#include "cli/doctor/kernels.h"
#include "cli/doctor/machine.h"
#include "cli/doctor/perplexity.h"
#include "cli/doctor/speed.h"
#include "cli/options/cache_flags.h"
#include "cli/options/model_choice.h"
#include "cli/terminal/fetch.h"
#include "cli/terminal/quantity.h"
#include "cli/verbs/verb.h"
#include "engine/load/preflight.h"

#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

enum { SEQUENCES_AT_ONCE = 4, OPEN_FOLDERS_MAX = 16 };

typedef struct {
    const char *parent_folder;
    CountList depths;
} DoctorFlags;

typedef struct {
    DoctorFlags flags;
    ModelFlags model_flags;
    const char *model_path;
    char folder[PATH_MAX]; // empty until it is made
    Report report;
    const char *stage; // the check that an error would be reported under
    Error error;

    DoctorProbe turns[EXACTNESS_TURNS];
    Speeds speeds;
    MemoryPlan plan;
    size_t kv_bytes_per_token, peak_bytes;
    double bandwidth;
} Doctor;

static const Flag doctor_flags[] = {
    {"cache-dir", "FOLDER", FLAG_TEXT, offsetof(DoctorFlags, parent_folder),
     .help = "the disk to test, where a temporary folder is made (default: $XDG_CACHE_HOME/hearth)"},
    {"depth", "N,...", FLAG_COUNT_LIST, offsetof(DoctorFlags, depths), 1, 1 << 24,
     "where to time the model (default: 256, 2k, 12k and on a GPU 48k, while each should take under a minute)"},
};

static bool make_folder(Doctor *doctor, Arena *arena) {
    const char *parent = doctor->flags.parent_folder;
    if (!parent) parent = user_folder(arena, USER_CACHE, &doctor->error);
    if (!parent || !file_make_folders(parent, 0700, &doctor->error)) return false;
    snprintf(doctor->folder, sizeof doctor->folder, "%s/doctor-XXXXXX", parent);
    if (mkdtemp(doctor->folder)) return true;
    doctor->folder[0] = '\0';
    return FAIL(&doctor->error, STATUS_IO, "cannot make a folder in %s: %s", parent, strerror(errno));
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    remove(path);
    return 0;
}

// With no store, nothing is cached.
static ChatModel *load(Doctor *doctor, Store *store) {
    ChatModelOptions options = {.engine = doctor->model_flags.engine};
    options.engine.no_cache = !store;
    options.engine.store = store;
    doctor->stage = "load";
    return chat_model_load(doctor->model_path, &options, &doctor->error);
}

static void describe(Report *report, const EngineInfo *info) {
    int commonest = 0;
    for (int type = 0; type < WEIGHT_TYPE_COUNT; type++)
        if (info->model.type_bytes[type] > info->model.type_bytes[commonest]) commonest = type;
    report_fact(report, "model", "%s, %.0fM parameters in %s, mostly %s; context %d of %d", info->model.family,
                (double)info->model.parameters / 1e6, quantity_format_size(info->model.weight_bytes).text,
                weight_type_name(commonest), info->context, info->model.context);
    report_fact(report, "device", "%s; arithmetic %s\n", info->backend_description, info->arithmetic_id);
    MissedGpu miss = devices_missed_gpu();
    if (miss.has_driver) report_advise(report, "The GPU is not used: %s.", miss.cause.message);
    if (info->model.published_drafter)
        report_advise(report, "A drafter is published for this model, and should make its replies faster: --draft %s",
                      info->model.published_drafter);
}

static bool check_without_cache(Doctor *doctor, const ChatModel *model) {
    Report *report = &doctor->report;
    Error *error = &doctor->error;
    const EngineInfo *info = engine_info(model->engine);
    describe(report, info);
    doctor->plan = info->plan;
    doctor->kv_bytes_per_token = info->model.kv_bytes_per_token;
    if (info->context < EXACTNESS_CONTEXT)
        return FAIL(error, STATUS_TOO_LARGE, "the checks need a context of %d tokens", EXACTNESS_CONTEXT);
    if (info->context < info->model.context && !doctor->model_flags.engine.context)
        report_advise(report,
                      "Memory holds %d tokens of this model's %d. For longer conversations raise %s, or take a "
                      "smaller quant.",
                      info->context, info->model.context, info->plan.sizes.on_device ? "--device-memory" : "--memory");
    doctor->stage = "compute";
    bool ok = perplexity_check(report, model, error) && exactness_check_drafts(report, model, error) &&
              exactness_check_batches(report, model, error) &&
              exactness_hold_conversation(model, doctor->turns, error) &&
              speed_measure(model, &doctor->flags.depths, &doctor->speeds, error);
    doctor->peak_bytes = host_resident_bytes().peak;
    return ok;
}

static bool check_cache(Doctor *doctor, bool after_restart) {
    CacheFlags flags = cache_flags_default();
    flags.folder = doctor->folder;
    Store *store;
    doctor->stage = "disk";
    if (!cache_flags_open_store(&flags, &store, &doctor->error)) return false;
    ChatModel *model = load(doctor, store);
    if (model) doctor->stage = "compute";
    bool ok = model && (after_restart ? exactness_check_disk : exactness_check_memory)(&doctor->report, model,
                                                                                       doctor->turns, &doctor->error);
    chat_model_destroy(model);
    store_close(store);
    return ok;
}

// Runs with no model loaded, so that the test of bandwidth has room.
static bool check_machine(Doctor *doctor) {
    Report *report = &doctor->report;
    DepthSpeed deepest = doctor->speeds.at[0];
    for (size_t i = 0; i < doctor->speeds.count; i++)
        if (doctor->speeds.at[i].depth > deepest.depth) deepest = doctor->speeds.at[i];
    machine_judge_memory(report, &doctor->plan, doctor->peak_bytes, MAX(deepest.depth, EXACTNESS_CONTEXT),
                         SEQUENCES_AT_ONCE);
    DiskSpeed disk;
    doctor->stage = "disk";
    if (!machine_time_disk(doctor->folder, &disk, &doctor->error)) return false;
    machine_judge_disk(report, disk, deepest.prefill_rate * (double)doctor->kv_bytes_per_token);

    doctor->stage = "bandwidth";
    if (!bandwidth_measure(&doctor->model_flags.engine.backend, doctor->plan.process.limit / 2, &doctor->bandwidth,
                           &doctor->error))
        return false;
    report_check(report, VERDICT_OK, "bandwidth", "%.1f GB/s", doctor->bandwidth / 1e9);
    speed_judge(report, &doctor->speeds, doctor->bandwidth, doctor->plan.sizes.on_device);
    return true;
}

static bool run_checks(Doctor *doctor, const char *name, Arena *arena) {
    doctor->stage = "disk";
    if (!make_folder(doctor, arena)) return false;
    doctor->stage = "load";
    doctor->model_path =
        fetch_model(arena, name, (HubOptions){.check = preflight_check(&doctor->model_flags.engine)}, &doctor->error);
    ChatModel *model = doctor->model_path ? load(doctor, NULL) : NULL;
    bool ok = model && check_without_cache(doctor, model);
    chat_model_destroy(model);
    return ok && check_cache(doctor, false) && check_cache(doctor, true) && check_machine(doctor);
}

// The self-test is reported whatever has failed, since it may be the cause.
static bool check_kernels(Doctor *doctor, bool has_run) {
    kernels_report_self_tests(&doctor->report);
    if (!has_run) return false;
    doctor->stage = "kernels";
    return kernels_report_speeds(&doctor->report, &doctor->model_flags.engine.backend, doctor->bandwidth,
                                 &doctor->error);
}

static void interrupt(int signal_number) {
    probe_interrupted = signal_number;
}

int doctor_main(int argc, char **argv) {
    Doctor doctor = {.model_flags = model_flags_default(), .report.stream = stdout};
    const char *settings_path = NULL;
    const FlagGroup groups[] = {FLAG_GROUP("Checks", doctor_flags, &doctor.flags),
                                serve_flags_file_group(&settings_path), model_flags_engine_group(&doctor.model_flags)};
    const Command command = {"doctor", "MODEL",
                             "Checks that this machine runs a model exactly, inside its memory and at a fair speed. "
                             "It reads the settings file; give it the flags that you serve with too.\n\n" MODEL_HELP,
                             groups, COUNT_OF(groups)};
    VerbArguments arguments;
    int status;
    if (!verb_parse(&command, argc, argv, &arguments, &status)) return status;

    ModelChoice choice;
    if (!model_choice_read(&choice, settings_path, &arguments, &doctor.error)) {
        model_choice_free(&choice);
        return verb_fail(&doctor.error);
    }
    doctor.model_flags = choice.flags.model;
    doctor.flags.parent_folder = choice.flags.cache.folder;

    // The first signal lets the folder be removed, and a second ends the process at once.
    const struct sigaction action = {.sa_handler = interrupt, .sa_flags = SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    log_set_level(LOG_WARNING);
    self_test_forget();
    machine_describe(&doctor.report);
    bool ran = check_kernels(&doctor, run_checks(&doctor, choice.source, &choice.arena));
    model_choice_free(&choice);
    probes_free(doctor.turns, EXACTNESS_TURNS);
    if (doctor.folder[0]) nftw(doctor.folder, remove_entry, OPEN_FOLDERS_MAX, FTW_DEPTH | FTW_PHYS);
    if (probe_interrupted) raise(probe_interrupted);
    if (!ran) report_error(&doctor.report, doctor.stage, &doctor.error);
    report_finish(&doctor.report);
    return doctor.report.failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
