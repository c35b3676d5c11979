#include "model/blocks/indexed_attention.h"

#include "formats/tensor_view.h"

enum { QUERY_WIDTH = INDEX_HEADS * INDEX_HEAD_SIZE };

Indexer load_shared_indexer(Loader *loader, Rope rope) {
    Indexer indexer = {.rope = rope};
    indexer.queries = loader_rows(loader, ROWS_PROJECTED, QUERY_WIDTH);
    indexer.keys = loader_rows(loader, ROWS_PROJECTED, INDEX_HEAD_SIZE);
    indexer.blocks = loader_rows(loader, ROWS_PROJECTED, loader->config->chosen_blocks);
    return indexer;
}

// Safetensors stack the two matrices in one.
static Projection load_index_input(Loader *loader, const Indexer *indexer) {
    Projection input = {0};
    if (loader->is_gguf) {
        load_projection_part(loader, &input, (TensorName){"indexer.k_proj.weight", NULL}, INDEX_HEAD_SIZE,
                             indexer->keys);
        load_projection_part(loader, &input, (TensorName){"indexer.q_proj.weight", NULL}, QUERY_WIDTH,
                             indexer->queries);
        return input;
    }
    Tensor both = loader_matrix(loader, (TensorName){NULL, "self_attn.indexer.index_qk_proj.weight"},
                                QUERY_WIDTH + INDEX_HEAD_SIZE, loader->config->hidden_size);
    if (loader->failed) return input;
    Tensor keys = tensor_view_rows(&both, QUERY_WIDTH, INDEX_HEAD_SIZE);
    Tensor queries = tensor_view_rows(&both, 0, QUERY_WIDTH);
    input.part_count = 2;
    input.parts[0].matrix = loader_hand_over(loader, &keys);
    input.parts[0].output = indexer->keys;
    input.parts[1].matrix = loader_hand_over(loader, &queries);
    input.parts[1].output = indexer->queries;
    return input;
}

IndexedAttention load_indexed_attention(Loader *loader, const Attention *attention, const Indexer *indexer) {
    IndexedAttention result = {.index_input = load_index_input(loader, indexer), .indexer = *indexer};
    result.indexer.is_drafters = attention->is_drafters;
    result.indexer.query_norm = load_norm(
        loader, (TensorName){"indexer.q_norm.weight", "self_attn.indexer.q_layernorm.weight"}, INDEX_HEAD_SIZE);
    result.indexer.key_norm = load_norm(
        loader, (TensorName){"indexer.k_norm.weight", "self_attn.indexer.k_layernorm.weight"}, INDEX_HEAD_SIZE);
    result.block = load_attention_block(loader, attention, true);
    result.block.attention.blocks = indexer->blocks;
    return result;
}

void indexed_attention(Pass *pass, const IndexedAttention *attention, const Rows *input, Rows *branch) {
    const AttentionBlock *block = &attention->block;
    op_project(pass, input, &attention->index_input);
    op_project(pass, input, &block->input);
    op_index(pass, &attention->indexer);
    op_attend(pass, &block->attention);
    op_project_set(pass, block->attention.output, block->output, branch);
}

void indexed_attention_store(Pass *pass, const IndexedAttention *attention, const Rows *input) {
    Projection index_input = {.part_count = 1, .parts = {attention->index_input.parts[0]}};
    Indexer indexer = attention->indexer;
    indexer.queries = indexer.blocks = NULL;
    StoreBlock store = store_block(&attention->block, (Norm){0});
    op_project(pass, input, &index_input);
    op_project(pass, input, &store.input);
    op_index(pass, &indexer);
    op_attend(pass, &store.attention);
}
