// The placement policy, on made-up models and machines.
#include "engine/load/tower_cost.h"
#include "engine/placement/placement_history.h"
#include "engine/placement/placement_text.h"
#include "support/model_files.h"
#include "support/random.h"
#include "support/testing.h"

enum { USEFUL = 32768 };

// Like a 27B hybrid at 4 bits: 15.5 GiB, 64 KiB a token and a state of 144 MiB.
static ModelInfo dense_model(void) {
    ModelInfo info = {.vocabulary = 248320,
                      .hidden_size = 5120,
                      .context = 262144,
                      .layers = 64,
                      .last_cut = 63,
                      .attention_layers = 16,
                      .delta_layers = 48,
                      .weight_bytes = 1536 * MIB + 64 * (224 * MIB),
                      .table_bytes = 680 * MIB,
                      .spillable_bytes = 856 * MIB + 64 * (224 * MIB),
                      .widest_operand = 17408,
                      .kv_bytes_per_token = 64 * KIB,
                      .state_bytes = 48 * (3 * MIB)};
    for (int i = 0; i < info.layers; i++)
        info.each_layer[i] = (LayerInfo){224 * MIB, 0, 0, 224 * MIB, true, i % 4 == 3 ? SLAB_PAGE : SLAB_STATE};
    return info;
}

// Like a 35B-A3B: 18.4 GiB, of which 16.9 are experts.
static ModelInfo moe_model(void) {
    ModelInfo info = {.vocabulary = 248320,
                      .hidden_size = 2048,
                      .context = 262144,
                      .layers = 40,
                      .last_cut = 39,
                      .attention_layers = 10,
                      .delta_layers = 30,
                      .experts = {40, 256, 8, 40 * (432 * MIB), 1728 * KIB, false},
                      .weight_bytes = 680 * MIB + 40 * (454 * MIB),
                      .table_bytes = 272 * MIB,
                      .spillable_bytes = 408 * MIB + 40 * (20 * MIB),
                      .kv_bytes_per_token = 20 * KIB,
                      .state_bytes = 30 * (2 * MIB)};
    for (int i = 0; i < info.layers; i++)
        info.each_layer[i] =
            (LayerInfo){454 * MIB, 436 * MIB, 432 * MIB, 20 * MIB, true, i % 4 == 3 ? SLAB_PAGE : SLAB_STATE};
    return info;
}

// `gpu_mib` has the free memory of each GPU in the list.
static PlaceProblem problem_on(const ModelInfo *info, const char *list, const size_t *gpu_mib, size_t host_gib) {
    PlaceProblem problem = {.info = info, .limits.host_bytes = host_gib * GIB, .has_disk = true};
    Error error;
    assert_ok(devices_parse(list, &problem.devices, &error), error);
    for (DeviceFacts *device = problem.devices.items; device->is_device; device++)
        device->available = device->available_at_start = *gpu_mib++ * MIB;
    for (Pace pace = 0; pace < PACE_COUNT; pace++)
        problem.steps[pace] = (ModelLimits){.max_rows = pace == PACE_CPU    ? 256
                                                        : pace == PACE_LINK ? 2048
                                                                            : 1024,
                                            .max_samples = 8};
    return problem;
}

static MemoryPlan expect_plan(const PlaceProblem *problem, const char *expected) {
    PlacedModel found = place_model(problem);
    Buffer text = {0};
    place_describe(&text, &found.sizes);
    assert_string_equal(buffer_str(&text).data, expected);
    buffer_free(&text);
    MemoryPlan plan;
    Error error;
    assert_ok(plan_memory(&found.sizes, true, problem->limits, MAX(problem->context, 1), &plan, &error), error);
    assert_int_equal(plan.longest_context, found.longest_context);
    return plan;
}

static void expect_refusal(const PlaceProblem *problem, const char *place, const char *flag) {
    PlacedModel found = place_model(problem);
    assert_int_equal(found.longest_context, 0);
    MemoryPlan plan;
    Error error;
    assert_false(plan_memory(&found.sizes, true, problem->limits, MAX(problem->context, 256), &plan, &error));
    assert_contains(error.message, place);
    assert_contains(error.message, flag);
}

TEST(a_model_that_fits_one_gpu_stays_there) {
    ModelInfo info = dense_model();
    PlaceProblem problem = problem_on(&info, "cuda:0,cuda:1,cpu", (size_t[]){24000, 24000}, 32);
    assert_true(expect_plan(&problem, "all layers on cuda:0").longest_context >= USEFUL);
    problem.context = 200000;
    expect_plan(&problem, "layers 0-18 on cuda:1; layers 19-63 on cuda:0");
}

TEST(grids_are_widened_only_with_memory_to_spare) {
    ModelInfo info = dense_model();
    info.type_bytes[WEIGHT_Q4_K] = GIB;
    assert_int_equal(sizes_widening(&info), 0);
    info.type_bytes[WEIGHT_IQ3_S] = 110 * (100 * MIB);
    size_t growth = sizes_widening(&info);
    assert_int_equal(growth, 28 * (100 * MIB));
    static const struct {
        size_t gpu_mib;
        int context;
        bool spares;
    } cases[] = {{80000, 262144, true}, {24000, 4096, false}, {35500, 4096, true}, {35500, 262144, false}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        PlaceProblem problem = problem_on(&info, "cuda:0,cpu", &cases[i].gpu_mib, 32);
        PlacedModel found = place_model(&problem);
        assert_true(found.longest_context >= cases[i].context);
        assert_int_equal(plan_can_spare(&found.sizes, true, problem.limits, cases[i].context, growth), cases[i].spares);
    }
}

TEST(a_state_on_cuda_has_room_for_its_open_chunk) {
    ModelInfo info = dense_model();
    info.delta_key_heads = 16, info.delta_value_heads = 48;
    PlaceProblem problem = problem_on(&info, "cuda,cpu", (size_t[]){24000}, 32);
    assert_int_equal(place_model(&problem).sizes.state_bytes, 48 * (3 * MIB + 486 * KIB));
    problem = problem_on(&info, "vulkan,cpu", (size_t[]){24000}, 32);
    assert_int_equal(place_model(&problem).sizes.state_bytes, 48 * (3 * MIB));
}

TEST(gpus_are_filled_evenly_before_the_cpu_gets_anything) {
    ModelInfo info = dense_model();
    PlaceProblem problem = problem_on(&info, "cuda:0,cuda:1,cpu", (size_t[]){16000, 16000}, 32);
    assert_true(expect_plan(&problem, "layers 0-29 on cuda:1; layers 30-63 on cuda:0").longest_context >= 4 * USEFUL);
    problem = problem_on(&info, "cuda:0,cuda:1,cpu", (size_t[]){8000, 8000}, 32);
    expect_plan(&problem, "layers 0-17 on cpu; layers 18-43 on cuda:1; layers 44-63 on cuda:0");
}

TEST(the_cpu_takes_what_leaves_room_for_a_useful_context) {
    ModelInfo info = dense_model();
    PlaceProblem problem = problem_on(&info, "cuda,cpu", (size_t[]){12000}, 32);
    assert_true(expect_plan(&problem, "layers 0-30 on cpu; layers 31-63 on cuda:0").longest_context >= USEFUL);
    assert_int_equal(place_model(&problem).pace, PACE_CPU);
    problem.context = 2048;
    expect_plan(&problem, "layers 0-24 on cpu; layers 25-63 on cuda:0");
    problem = problem_on(&info, "cuda,cpu", (size_t[]){2000}, 32);
    expect_plan(&problem, "all layers on cpu");
}

TEST(small_changes_in_free_memory_move_no_layer) {
    ModelInfo info = dense_model();
    int changes = 0, before = -1;
    for (size_t free_mib = 10000; free_mib < 12000; free_mib += 10) {
        PlaceProblem problem = problem_on(&info, "cuda,cpu", &free_mib, 32);
        int now = place_model(&problem).sizes.placement.first_layers[0];
        changes += before >= 0 && now != before;
        before = now;
        problem.devices.items[0].available /= 2; // another model has come
        problem.limits.share = 0.5;
        assert_int_equal(place_model(&problem).sizes.placement.first_layers[0], now);
    }
    assert_in_range(changes, 1, 4);
}

static TowerCost cost_of_tower(PlaceProblem problem) {
    PlacedModel without = place_model(&problem);
    for (Pace pace = 0; pace < PACE_COUNT; pace++) problem.steps[pace].tower_bytes = GIB;
    PlacedModel with = place_model(&problem);
    return tower_cost(&with, &without, problem.context ? problem.context : problem.info->context, 1024);
}

TEST(a_tower_is_free_only_if_it_moves_no_weight_and_takes_no_context) {
    ModelInfo dense = dense_model(), moe = moe_model(), spillable = dense;
    spillable.spillable_bytes = 64 * (224 * MIB);
    // A fixed context is met either way, so only the weights tell: layers, experts, and matrices in RAM.
    PlaceProblem spilling[] = {problem_on(&dense, "cuda,cpu", (size_t[]){12000}, 32),
                               problem_on(&dense, "cuda:0,cuda:1", (size_t[]){12000, 12000}, 32),
                               problem_on(&moe, "cuda,cpu", (size_t[]){12000}, 64),
                               problem_on(&moe, "cuda,cpu", (size_t[]){12000}, 64),
                               problem_on(&spillable, "cuda,cpu", (size_t[]){12000}, 32)};
    spilling[4].devices.items[0].has_int8 = true;
    assert_true(place_model(&spilling[4]).sizes.placement.spilled_share > 0);
    spilling[3].options.experts = EXPERTS_CPU;
    for (size_t i = 0; i < COUNT_OF(spilling); i++) {
        spilling[i].context = USEFUL;
        TowerCost cost = cost_of_tower(spilling[i]);
        assert_true(cost.context_with == USEFUL && !tower_is_affordable(&cost));
        TowerNote note = tower_note_kept(&cost, false);
        assert_true(note.is_warning);
        assert_contains(note.text, "takes 1024 MiB, and displaces weights");
    }
    PlaceProblem whole = problem_on(&dense, "cuda,cpu", (size_t[]){24000}, 32);
    TowerCost cost = cost_of_tower(whole);
    assert_true(tower_is_affordable(&cost) && !tower_is_free(&cost));
    assert_int_equal(cost.context_without - cost.context_with, GIB / dense.kv_bytes_per_token);
    whole.context = USEFUL;
    cost = cost_of_tower(whole);
    assert_true(tower_is_free(&cost));
}

// One start of a process, which has the folder from the earlier ones.
static PlacedModel start_with(const ModelInfo *info, const char *folder, const char *name, size_t free_mib) {
    Error error;
    Store *store = store_open(&(StoreOptions){.folder = folder, .cap_bytes = GIB}, &error);
    assert_ok(store, error);
    PlaceProblem problem = problem_on(info, "cuda,cpu", &free_mib, 32);
    PlacedModel found = place_as_before(&problem, store, name);
    store_close(store);
    assert_true(found.longest_context >= USEFUL);
    return found;
}

static int cpu_layers(PlacedModel arrangement) {
    return arrangement.sizes.placement.first_layers[0];
}

TEST(free_memory_that_comes_and_goes_moves_no_layer) {
    ModelInfo info = dense_model();
    Temporary folder = temporary_create();
    PlacedModel high = start_with(&info, folder.path, "a", 12200), low = start_with(&info, folder.path, "a", 11000);
    assert_true(cpu_layers(low) > cpu_layers(high));
    for (size_t free_mib = 12200; free_mib > 11000; free_mib -= 400) {
        PlacedModel again = start_with(&info, folder.path, "a", free_mib);
        assert_int_equal(cpu_layers(again), cpu_layers(low));
        assert_true(again.longest_context > low.longest_context); // the cache gets what is held back
    }
    assert_int_equal(cpu_layers(start_with(&info, folder.path, "b", 12200)), cpu_layers(high));

    // One start beside a program that took much of the GPU does not slow the model for good.
    assert_true(cpu_layers(start_with(&info, folder.path, "a", 9000)) > cpu_layers(low));
    assert_int_equal(cpu_layers(start_with(&info, folder.path, "a", 12200)), cpu_layers(high));
    assert_true(cpu_layers(start_with(&info, folder.path, "a", 19000)) > 0);
    assert_int_equal(cpu_layers(start_with(&info, folder.path, "a", 21000)), 0);
    temporary_destroy(&folder);
}

TEST(flags_override_the_choice) {
    ModelInfo info = dense_model();
    PlaceProblem problem = problem_on(&info, "cuda:0=3,cuda:1=4,cpu=1", (size_t[]){80000, 80000}, 32);
    expect_plan(&problem, "layers 0-7 on cpu; layers 8-39 on cuda:1; layers 40-63 on cuda:0");
    problem = problem_on(&info, "cuda,cpu", (size_t[]){80000}, 32);
    problem.options.gpu_layers = 10;
    expect_plan(&problem, "layers 0-53 on cpu; layers 54-63 on cuda:0");
    problem.options.gpu_layers = 99;
    expect_plan(&problem, "all layers on cuda:0");

    info.last_cut = 20;
    problem.options.gpu_layers = 10;
    expect_plan(&problem, "layers 0-19 on cpu; layers 20-63 on cuda:0");
    problem = problem_on(&info, "cuda,cpu", (size_t[]){12000}, 32);
    expect_plan(&problem, "all layers on cpu");
}

TEST(experts_stream_from_ram_or_else_move_to_the_cpu) {
    ModelInfo info = moe_model();
    PlaceProblem problem = problem_on(&info, "cuda,cpu", (size_t[]){12000}, 32);
    MemoryPlan plan = expect_plan(&problem, "all layers on cuda:0; the experts of layers 0-39 stream from RAM");
    assert_true(plan.sizes.expert_cache > 7 * GIB && plan.sizes.for_devices > info.experts.bytes);
    assert_true(plan.longest_context >= USEFUL);
    problem.limits.host_bytes = 16 * GIB;
    expect_plan(&problem, "all layers on cuda:0; the experts of layers 0-32 stream from RAM");
    problem.options.experts = EXPERTS_CPU;
    expect_plan(&problem, "all layers on cuda:0; the experts of layers 0-21 on cpu");
    problem.options.cpu_experts = 30;
    expect_plan(&problem, "all layers on cuda:0; the experts of layers 0-29 on cpu");
    problem.options = (PlaceOptions){0};
    problem.limits.host_bytes = 6 * GIB;
    expect_plan(&problem,
                "all layers on cuda:0; the experts of layers 0-21 on cpu; the experts of layers 0-21 stream from disk");
}

TEST(experts_stream_from_disk_on_the_cpu) {
    ModelInfo info = moe_model();
    PlaceProblem problem = problem_on(&info, "cpu", NULL, 9);
    MemoryPlan plan = expect_plan(&problem, "all layers on cpu; the experts of layers 0-39 stream from disk");
    assert_true(plan.sizes.expert_cache > 5 * GIB && plan.longest_context >= USEFUL);
    info.experts.are_converted = true;
    expect_refusal(&problem, "weights 18840", "--memory");
    problem.limits.host_bytes = 32 * GIB;
    expect_plan(&problem, "all layers on cpu");
}

static PlaceProblem problem_with_int8(const ModelInfo *info, const char *list, size_t gpu_mib, size_t host_gib) {
    PlaceProblem problem = problem_on(info, list, &gpu_mib, host_gib);
    problem.devices.items[0].has_int8 = true;
    return problem;
}

static Placement placement_of(const PlaceProblem *problem) {
    return place_model(problem).sizes.placement;
}

TEST(int8_is_for_cards_that_prefer_it_and_models_that_spill) {
    ModelInfo info = dense_model();
    PlaceProblem problem = problem_with_int8(&info, "cuda,cpu", 24000, 32);
    assert_false(placement_of(&problem).is_int8);
    problem.devices.items[0].prefers_int8 = true;
    assert_true(placement_of(&problem).is_int8);
    assert_int_equal(expect_plan(&problem, "all layers on cuda:0").sizes.spilled, 0);
    problem.options.arithmetic = ARITHMETIC_F16;
    assert_false(placement_of(&problem).is_int8);

    problem = problem_with_int8(&info, "cuda,cpu", 12000, 32);
    MemoryPlan plan = expect_plan(&problem, "all layers on cuda:0; 55% of the matrices stay in RAM");
    assert_true(plan.sizes.placement.is_int8 && plan.sizes.placement.cpu_helps && plan.longest_context >= USEFUL);
    assert_true(plan.sizes.for_devices > plan.sizes.spilled);
    assert_int_equal(place_model(&problem).pace, PACE_LINK);
    problem.options.arithmetic = ARITHMETIC_F16;
    expect_plan(&problem, "layers 0-30 on cpu; layers 31-63 on cuda:0");
    problem.options = (PlaceOptions){.gpu_layers = 10};
    expect_plan(&problem, "layers 0-53 on cpu; layers 54-63 on cuda:0");
    problem = problem_with_int8(&info, "cuda", 12000, 32);
    expect_refusal(&problem, "on cuda:0", "--device auto");
}

TEST(fp8_spills_no_matrix_and_counts_its_rounded_rows) {
    ModelInfo info = dense_model();
    PlaceProblem problem = problem_with_int8(&info, "cuda,cpu", 24000, 32);
    problem.devices.items[0].has_fp8 = true;
    assert_false(placement_of(&problem).is_fp8);
    size_t plain_scratch = place_model(&problem).sizes.scratch;
    problem.options.arithmetic = ARITHMETIC_FP8;
    assert_true(place_model(&problem).sizes.scratch > plain_scratch);

    problem.devices.items[0].available_at_start = problem.devices.items[0].available = 12000 * MIB;
    PlacedModel found = place_model(&problem);
    assert_true(found.sizes.placement.is_fp8 && !found.sizes.placement.is_int8 && cpu_layers(found) > 0);
    assert_int_equal(found.sizes.spilled, 0);
}

TEST(layers_go_to_the_cpu_where_the_kv_does_not_fit) {
    ModelInfo info = dense_model();
    PlaceProblem problem = problem_with_int8(&info, "cuda,cpu", 8000, 32);
    problem.context = 128 * 1024;
    PlacedModel found = place_model(&problem);
    assert_true(found.longest_context >= problem.context && cpu_layers(found) > 0);
    assert_int_equal(found.sizes.spilled, 0);
}

TEST(experts_spill_before_any_other_matrix) {
    ModelInfo info = moe_model();
    PlaceProblem problem = problem_with_int8(&info, "cuda,cpu", 10000, 32);
    const char *text = "all layers on cuda:0; the experts of layers 0-39 stream from RAM; the embedding stays in RAM";
    assert_true(expect_plan(&problem, text).sizes.placement.cpu_helps);
    problem.options.experts = EXPERTS_STREAM;
    assert_false(expect_plan(&problem, text).sizes.placement.cpu_helps);
    problem.options.experts = EXPERTS_CPU;
    assert_true(placement_of(&problem).offloaded_layers > 0);
    problem = problem_with_int8(&info, "cuda,cpu", 4500, 32);
    assert_true(placement_of(&problem).spilled_share > 0 && placement_of(&problem).streamed_layers == info.layers);
}

TEST(spilling_refuses_no_context_that_layers_allow_and_keeps_every_limit) {
    const ModelInfo models[] = {dense_model(), moe_model()};
    Random random = {2};
    int spilled = 0;
    for (int i = 0; i < 300; i++) {
        size_t gpu_mib = (size_t)random_below(&random, 22000), host_gib = 1 + (size_t)random_below(&random, 30);
        PlaceProblem problem = problem_with_int8(&models[i % 2], i % 5 ? "cuda,cpu" : "cuda", gpu_mib, host_gib);
        problem.devices.items[0].prefers_int8 = i % 3 == 0;
        problem.context = 256 + random_below(&random, 140000);
        PlacedModel found = place_model(&problem);
        problem.options.arithmetic = ARITHMETIC_F16;
        if (!found.longest_context) assert_int_equal(place_model(&problem).longest_context, 0);
        if (!found.longest_context || !found.sizes.spilled) continue;
        spilled++;
        MemoryPlan plan;
        Error error;
        assert_ok(plan_memory(&found.sizes, true, problem.limits, problem.context, &plan, &error), error);
        assert_true(part_fixed_bytes(plan.sizes.parts) + plan.slabs + 512 * MIB <= gpu_mib * MIB);
        assert_true(plan.sizes.for_devices + plan.ram_cache <= plan.process.models);
    }
    assert_in_range(spilled, 50, 250);
}

TEST(a_model_that_fits_nowhere_is_refused_with_the_flag_to_change) {
    ModelInfo info = dense_model();
    PlaceProblem problem = problem_on(&info, "cuda,cpu", (size_t[]){8000}, 6);
    expect_refusal(&problem, "on the host", "Raise --memory");
    problem = problem_on(&info, "cuda", (size_t[]){8000}, 64);
    expect_refusal(&problem, "on cuda:0 (weights 15872,", "--device auto");
    problem = problem_on(&info, "cuda,cpu", (size_t[]){8000}, 64);
    problem.options.gpu_layers = 60;
    expect_refusal(&problem, "on cuda:0", "--gpu-layers");
}

TEST(a_window_takes_the_same_memory_at_any_depth) {
    ModelSizes sizes = {.page_bytes = MIB, .window_bytes = 10 * MIB, .window_pages = 20};
    assert_int_equal(sizes_of_sequence(&sizes, 64000) - sizes_of_sequence(&sizes, 32000), 500 * MIB);
    for (int context = PAGE_TOKENS; context < 40 * PAGE_TOKENS; context += PAGE_TOKENS) {
        size_t bytes = sizes_of_sequence(&sizes, context);
        assert_int_equal(sizes_longest_context(&sizes, bytes), context);
        assert_int_equal(sizes_longest_context(&sizes, bytes - 1), context - PAGE_TOKENS);
    }
}

TEST(any_plan_that_fits_stays_inside_every_limit) {
    static const char *const lists[] = {"cpu",           "cuda",         "cuda,cpu",
                                        "cuda:0,cuda:1", "cuda=2,cpu=1", "cuda:0,cuda:1,cuda:2,cpu"};
    const ModelInfo models[] = {dense_model(), moe_model()};
    Random random = {1};
    int fitted = 0;
    for (int i = 0; i < 300; i++) {
        size_t gpus[3];
        for (size_t j = 0; j < COUNT_OF(gpus); j++) gpus[j] = (size_t)random_below(&random, 20000);
        PlaceProblem problem = problem_on(&models[i % 2], lists[random_below(&random, COUNT_OF(lists))], gpus,
                                          1 + (size_t)random_below(&random, 30));
        problem.options.experts = (ExpertChoice)random_below(&random, 3);
        problem.context = random_below(&random, 2) * random_below(&random, 100000);
        PlacedModel found = place_model(&problem);
        MemoryPlan plan;
        Error error;
        if (!found.longest_context) continue;
        fitted++;
        const ModelSizes *sizes = &found.sizes;
        assert_ok(plan_memory(sizes, true, problem.limits, MAX(problem.context, 256), &plan, &error), error);
        size_t host = plan.process.runtime + plan.process.requests + sizes->tokenizer + sizes->for_devices +
                      plan.cache_index + plan.staging + plan.reply_log + plan.ram_cache;
        for (int part = 0; part < sizes->part_count; part++) {
            const PartSizes *own = &sizes->parts[part];
            size_t bytes = part_fixed_bytes(own) + plan_part_slabs(&plan, part);
            assert_true(own->weights > 0);
            if (own->device.is_device)
                assert_true(bytes + 512 * MIB <= own->device.available_at_start);
            else
                host += bytes;
        }
        assert_true(host <= problem.limits.host_bytes);
        if (!sizes->on_device) assert_int_equal(place_streams_from_disk(sizes), sizes->placement.streamed_layers > 0);
        if (sizes->parts[sizes->part_count - 1].device.is_device) assert_false(place_streams_from_disk(sizes));
        assert_int_equal(sizes->placement.first_layers[sizes->part_count - 1], 0);
        assert_int_equal(sizes->weights +
                             (size_t)sizes->placement.streamed_layers * problem.info->each_layer[0].expert_bytes,
                         problem.info->weight_bytes);
    }
    assert_in_range(fitted, 100, 290);
}

// As on a DGX Spark, with no flag for memory.
static PlaceProblem problem_on_shared_memory(const ModelInfo *info, const char *list, size_t available_mib) {
    PlaceProblem problem = problem_on(info, list, &available_mib, 0);
    problem.devices.items[0].shares_host_memory = true;
    return problem;
}

static size_t planned_bytes(const MemoryPlan *plan) {
    const ModelSizes *sizes = &plan->sizes;
    size_t bytes = plan->process.runtime + plan->process.requests + sizes->tokenizer + sizes->for_devices +
                   plan->cache_index + plan->staging + plan->reply_log + plan->ram_cache;
    for (int part = 0; part < sizes->part_count; part++)
        bytes += part_fixed_bytes(&sizes->parts[part]) + plan_part_slabs(plan, part);
    return bytes;
}

TEST(a_gpu_that_shares_the_hosts_memory_has_one_budget_and_no_ram_tier) {
    ModelInfo info = dense_model();
    PlaceProblem problem = problem_on_shared_memory(&info, "cuda,cpu", 115000);
    MemoryPlan plan = expect_plan(&problem, "all layers on cuda:0");
    assert_int_equal(plan.process.limit, 115000 * MIB);
    assert_int_equal(plan.ram_cache, 0);
    assert_in_range(planned_bytes(&plan), plan.process.limit - MIB, plan.process.limit);

    problem.limits.host_bytes = 40 * GIB;
    plan = expect_plan(&problem, "all layers on cuda:0");
    assert_in_range(planned_bytes(&plan), 40 * GIB - MIB, 40 * GIB);

    problem.limits.device_bytes = 24 * GIB;
    plan = expect_plan(&problem, "all layers on cuda:0");
    assert_int_equal(plan.ram_cache, 0);
    assert_int_equal(part_fixed_bytes(plan.sizes.parts) + plan.slabs, 24 * GIB);

    problem = problem_on_shared_memory(&info, "cuda,cpu", 16000);
    expect_refusal(&problem, "the host", "--memory");
}

TEST(experts_stream_from_disk_to_a_gpu_that_can_read_them) {
    ModelInfo info = moe_model();
    PlaceProblem problem = problem_on_shared_memory(&info, "vulkan,cpu", 12000);
    MemoryPlan plan = expect_plan(&problem, "all layers on vulkan:0; the experts of layers 0-39 stream from disk");
    assert_int_equal(plan.sizes.for_devices, 0);
    assert_in_range(plan.sizes.expert_cache, 6 * GIB, 10 * GIB);
    problem.options.experts = EXPERTS_CPU;
    assert_true(place_model(&problem).sizes.placement.offloaded_layers > 0);
}

TEST(any_plan_on_shared_memory_stays_inside_the_one_budget) {
    const ModelInfo models[] = {dense_model(), moe_model()};
    int from_disk = 0;
    for (size_t mib = 3000; mib < 30000; mib += 750) {
        for (const ModelInfo *info = models; info < models + COUNT_OF(models); info++) {
            PlaceProblem problem = problem_on_shared_memory(info, mib % 1500 ? "cuda,cpu" : "vulkan,cpu", mib);
            PlacedModel found = place_model(&problem);
            assert_true(found.longest_context || mib < (info->experts.layers ? 4500 : 22500));
            assert_int_equal(found.sizes.placement.first_layers[0], 0);
            if (!found.longest_context) continue;
            MemoryPlan plan;
            Error error;
            assert_ok(plan_memory(&found.sizes, true, problem.limits, 256, &plan, &error), error);
            assert_true(planned_bytes(&plan) <= mib * MIB);
            assert_int_equal(plan.ram_cache, 0);
            assert_false(place_streams_from_ram(&found.sizes));
            from_disk += place_streams_from_disk(&found.sizes);
        }
    }
    assert_true(from_disk > 10);
}

// Metal recommends a working set of two thirds of 32 GiB, and of three quarters of 64.
enum { MAC_32_MIB = 21845, MAC_64_MIB = 49152 };

// With the steps of a server that drafts.
static PlaceProblem problem_on_a_mac(const ModelInfo *info, size_t working_set_mib) {
    PlaceProblem problem = problem_on_shared_memory(info, "metal,cpu", working_set_mib);
    for (Pace pace = 0; pace < PACE_COUNT; pace++)
        problem.steps[pace] = (ModelLimits){.max_rows = 1088, .max_samples = 64};
    return problem;
}

// The sizes are those of the published shapes: the 27B, and Qwen3.8-27B-DFlash2 once it is quantized.
static ModelInfo drafted_27b(size_t weights_mib) {
    ModelInfo info = dense_model();
    info.weight_bytes = weights_mib * MIB;
    for (int i = 0; i < info.layers; i++) info.each_layer[i].weight_bytes = 204 * MIB;
    info.state_bytes = 150 * MIB;
    info.drafter = (DrafterInfo){.weight_bytes = 965 * MIB, .host_bytes = 243 * MIB, .kv_bytes_per_token = 20 * KIB};
    return info;
}

static void expect_32k_and_four_snapshots(const PlaceProblem *problem, size_t limit) {
    MemoryPlan plan = expect_plan(problem, "all layers on metal:0");
    assert_int_equal(plan.sizes.drafter, problem->info->drafter.weight_bytes);
    assert_int_equal(plan.sizes.page_bytes, PAGE_TOKENS * 84 * KIB);
    assert_true(plan.slabs >= USEFUL / PAGE_TOKENS * plan.sizes.page_bytes + (1 + 4) * plan.sizes.state_bytes);
    assert_true(planned_bytes(&plan) <= limit);
}

TEST(a_mac_of_32_gb_holds_the_27b_and_its_drafter) {
    ModelInfo mlx = drafted_27b(14435), q4_k = drafted_27b(14748);
    PlaceProblem problem = problem_on_a_mac(&mlx, MAC_32_MIB);
    expect_32k_and_four_snapshots(&problem, MAC_32_MIB * MIB);
    problem = problem_on_a_mac(&q4_k, 25559); // as macOS 26 recommends
    problem.limits.host_bytes = 22 * GIB - MIB;
    expect_32k_and_four_snapshots(&problem, 22 * GIB - MIB);
}

TEST(a_mac_of_64_gb_streams_the_experts_of_a_larger_model_from_disk) {
    ModelInfo info = moe_model(); // in the shape of the 122B-A10B, at 55 GB
    size_t experts = 1030 * MIB, layer = experts + 48 * MIB;
    info.hidden_size = 3072;
    info.layers = info.experts.layers = 48;
    info.last_cut = 47;
    info.attention_layers = 12;
    info.delta_layers = 36;
    info.kv_bytes_per_token = 24 * KIB;
    info.state_bytes = 36 * (4 * MIB);
    info.experts.bytes = 48 * experts;
    info.experts.largest_bytes = experts / 256;
    info.weight_bytes = 55000000000;
    for (int i = 0; i < info.layers; i++)
        info.each_layer[i] =
            (LayerInfo){layer, experts + 8 * MIB, experts, 0, true, i % 4 == 3 ? SLAB_PAGE : SLAB_STATE};
    PlaceProblem problem = problem_on_a_mac(&info, MAC_64_MIB);
    MemoryPlan plan = expect_plan(&problem, "all layers on metal:0; the experts of layers 0-47 stream from disk");
    assert_true(plan.sizes.expert_cache > info.experts.bytes / 4 * 3);
    assert_true(plan.longest_context >= USEFUL);
    assert_true(planned_bytes(&plan) <= MAC_64_MIB * MIB);
}

TEST(a_bad_list_of_devices_is_refused) {
    static const char *const lists[] = {"",
                                        "gpu",
                                        "cuda:",
                                        "cuda:-1",
                                        "cpu:0",
                                        "cuda,",
                                        "cpu,cuda",
                                        "cuda=1,cpu",
                                        "cuda=0,cpu=1",
                                        "cuda=,cpu=",
                                        "cuda=1x",
                                        "cuda:99999",
                                        "cpu,cpu,cpu,cpu,cpu,cpu,cpu,cpu,cpu,cpu"};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        Devices devices;
        Error error;
        assert_false(devices_parse(lists[i], &devices, &error));
        assert_contains(error.message, "--device");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_model_that_fits_one_gpu_stays_there),
        cmocka_unit_test(grids_are_widened_only_with_memory_to_spare),
        cmocka_unit_test(a_state_on_cuda_has_room_for_its_open_chunk),
        cmocka_unit_test(gpus_are_filled_evenly_before_the_cpu_gets_anything),
        cmocka_unit_test(the_cpu_takes_what_leaves_room_for_a_useful_context),
        cmocka_unit_test(small_changes_in_free_memory_move_no_layer),
        cmocka_unit_test(free_memory_that_comes_and_goes_moves_no_layer),
        cmocka_unit_test(flags_override_the_choice),
        cmocka_unit_test(experts_stream_from_ram_or_else_move_to_the_cpu),
        cmocka_unit_test(experts_stream_from_disk_on_the_cpu),
        cmocka_unit_test(int8_is_for_cards_that_prefer_it_and_models_that_spill),
        cmocka_unit_test(fp8_spills_no_matrix_and_counts_its_rounded_rows),
        cmocka_unit_test(layers_go_to_the_cpu_where_the_kv_does_not_fit),
        cmocka_unit_test(experts_spill_before_any_other_matrix),
        cmocka_unit_test(spilling_refuses_no_context_that_layers_allow_and_keeps_every_limit),
        cmocka_unit_test(a_model_that_fits_nowhere_is_refused_with_the_flag_to_change),
        cmocka_unit_test(a_window_takes_the_same_memory_at_any_depth),
        cmocka_unit_test(any_plan_that_fits_stays_inside_every_limit),
        cmocka_unit_test(a_gpu_that_shares_the_hosts_memory_has_one_budget_and_no_ram_tier),
        cmocka_unit_test(experts_stream_from_disk_to_a_gpu_that_can_read_them),
        cmocka_unit_test(any_plan_on_shared_memory_stays_inside_the_one_budget),
        cmocka_unit_test(a_mac_of_32_gb_holds_the_27b_and_its_drafter),
        cmocka_unit_test(a_mac_of_64_gb_streams_the_experts_of_a_larger_model_from_disk),
        cmocka_unit_test(a_tower_is_free_only_if_it_moves_no_weight_and_takes_no_context),
        cmocka_unit_test(a_bad_list_of_devices_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
