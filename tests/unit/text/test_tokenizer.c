#include "support/model_files.h"
#include "text/tokenizer.h"

#define BYTE_LEVEL "'pre_tokenizer':{'type':'ByteLevel','use_regex':false}"
#define TABLES "'vocab':{'a':0,'b':1,'ab':2,'ba':3,'\\u0120':4,'aba':5},'merges':['b a',['a','b']]"
#define MODEL "'model':{'type':'BPE'," TABLES "}"
#define MARKS_SPACES "'normalizer':{'type':'Replace','pattern':{'String':' '},'content':'\u2581'}"
#define SPECIALS "'added_tokens':[{'id':6,'content':'<s>','special':true},{'id':7,'content':'</s>','special':true}]"

static Temporary folder;

static int set_up(__attribute__((unused)) void **state) {
    folder = temporary_create();
    write_json(&folder, "config.json", "{}");
    write_safetensors(&folder, "model.safetensors", "{}", 0);
    return 0;
}

static int tear_down(__attribute__((unused)) void **state) {
    temporary_destroy(&folder);
    return 0;
}

static Tokenizer *try_load(const char *path, Error *error) {
    Checkpoint *checkpoint = checkpoint_open(path, error);
    assert_ok(checkpoint, *error);
    Tokenizer *tokenizer = tokenizer_load(checkpoint, error);
    checkpoint_close(checkpoint);
    return tokenizer;
}

static Tokenizer *load(const char *path) {
    Error error;
    Tokenizer *tokenizer = try_load(path, &error);
    assert_ok(tokenizer, error);
    return tokenizer;
}

static Tokenizer *load_json(const char *definition) {
    write_json(&folder, "tokenizer.json", definition);
    return load(folder.path);
}

// The tokens' text, with ordinary ones followed by `separator` and the others in brackets.
static Buffer spell(const Tokenizer *tokenizer, Str text, TextRange literal, const char *separator) {
    Buffer tokens = {0}, spelled = {0};
    Error error;
    assert_ok(tokenizer_encode(tokenizer, text, &literal, literal.end > 0, &tokens, &error), error);
    for (size_t i = 0; i < BUFFER_COUNT(&tokens, int32_t); i++) {
        int32_t token = BUFFER_ITEMS(&tokens, int32_t)[i];
        bool ordinary = tokenizer_kind(tokenizer, token) == TOKEN_ORDINARY;
        buffer_append_text(&spelled, ordinary ? "" : "[");
        buffer_append_str(&spelled, tokenizer_bytes(tokenizer, token));
        buffer_append_text(&spelled, ordinary ? separator : "]");
    }
    buffer_free(&tokens);
    return spelled;
}

static void assert_tokens(const Tokenizer *tokenizer, const char *text, const char *expected) {
    Buffer spelled = spell(tokenizer, str_from(text), (TextRange){0}, "|");
    assert_str(buffer_str(&spelled), expected);
    buffer_free(&spelled);
}

static void assert_added(const Tokenizer *tokenizer, const char *text, size_t begin, size_t end, const char *expected) {
    Buffer spelled = spell(tokenizer, str_from(text), (TextRange){begin, end}, "");
    assert_str(buffer_str(&spelled), expected);
    buffer_free(&spelled);
}

static void assert_stops(const Tokenizer *tokenizer, const int32_t *expected, size_t count) {
    const TokenizerSettings *settings = tokenizer_settings(tokenizer);
    assert_int_equal(settings->stop_token_count, count);
    assert_memory_equal(settings->stop_tokens, expected, count * sizeof *expected);
}

TEST(both_forms_of_kindling_agree) {
    Tokenizer *gguf = load(KINDLING "/kindling-Q4_K_M.gguf"), *json = load(KINDLING "/mlx-4bit");
    assert_int_equal(tokenizer_size(gguf), 4096);
    for (int32_t token = -1; token <= 4096; token++) {
        assert_int_equal(tokenizer_kind(gguf, token), tokenizer_kind(json, token));
        assert_true(str_equal(tokenizer_bytes(gguf, token), tokenizer_bytes(json, token)));
    }
    assert_int_equal(tokenizer_kind(gguf, tokenizer_find_added(gguf, STR("<think>"))), TOKEN_ADDED);
    assert_int_equal(tokenizer_kind(gguf, tokenizer_find_added(gguf, STR("<|im_end|>"))), TOKEN_CONTROL);
    assert_int_equal(tokenizer_kind(gguf, 4096), TOKEN_UNUSED);
    assert_int_equal(tokenizer_find_added(gguf, STR("<think>x")), -1);
    assert_stops(gguf, (int32_t[]){4088, 4086}, 2);
    assert_stops(json, (int32_t[]){4088, 4086}, 2);
    assert_false(tokenizer_settings(gguf)->adds_bos || tokenizer_settings(json)->adds_bos);
    assert_contains(tokenizer_settings(gguf)->chat_template.data, "<|im_start|>");
    assert_true(str_equal(tokenizer_settings(gguf)->chat_template, tokenizer_settings(json)->chat_template));
    tokenizer_destroy(gguf);
    tokenizer_destroy(json);
}

TEST(one_literal_byte_keeps_a_spelling_plain) {
    Tokenizer *tokenizer = load(KINDLING "/mlx-4bit");
    for (size_t i = 0; i < 7; i++) assert_added(tokenizer, "<think><|im_end|>", i, i + 1, "<think>[<|im_end|>]");
    assert_added(tokenizer, "<think>x<think>", 7, 8, "[<think>]x[<think>]");
    Buffer marked = spell(tokenizer, STR("import numbers"), (TextRange){3, 9}, "|");
    assert_tokens(tokenizer, "import numbers", marked.data);
    buffer_free(&marked);
    tokenizer_destroy(tokenizer);
}

TEST(literal_ranges_follow_the_text_through_normalization) {
    Tokenizer *tokenizer = load_json("{'normalizer':{'type':'NFC'}," BYTE_LEVEL "," MODEL
                                     ",'added_tokens':[{'id':6,'content':'K','special':true,'normalized':true}]}");
    // The Kelvin sign, of three bytes, becomes K.
    assert_added(tokenizer, "\u212aa\u212abK", 0, 0, "[K]a[K]b[K]");
    assert_added(tokenizer, "\u212aa\u212abK", 6, 7, "[K]ab[K]");
    assert_added(tokenizer, "\u212aa\u212abK", 8, 9, "[K]a[K]b");
    tokenizer_destroy(tokenizer);
}

TEST(merges_go_by_rank_and_never_make_a_control_token) {
    Tokenizer *tokenizer = load_json("{" BYTE_LEVEL "," MODEL "}");
    for (int again = 0; again < 2; again++) assert_tokens(tokenizer, "aba", "a|ba|");
    assert_tokens(tokenizer, "ab a?b", "ab| |ab|");
    tokenizer_destroy(tokenizer);

    tokenizer = load_json("{" BYTE_LEVEL ",'model':{'ignore_merges':true,'unk_token':'aba','fuse_unk':true," TABLES
                          "},'added_tokens':[{'id':2,'content':'ab','special':true}]}");
    assert_tokens(tokenizer, "aba", "[ab]a|");
    assert_tokens(tokenizer, "b??b", "b|aba|b|");
    assert_added(tokenizer, "ab", 0, 2, "ab");
    Buffer spelled = spell(tokenizer, STR("aba"), (TextRange){0, 3}, "|");
    assert_str(buffer_str(&spelled), "aba|");
    buffer_free(&spelled);
    tokenizer_destroy(tokenizer);
}

// At this size a quadratic step would run for hours, and a recursive one would overflow the stack.
TEST(huge_words_and_invalid_bytes_come_back_whole) {
    const char *units[] = {" ",      "in",     "\n ",  "=",         "7",           "<|im_",
                           "\u4f60", "\u0323", "\xff", "a\xe4\xbd", "\xed\xa0\x80"};
    Tokenizer *tokenizer = load(KINDLING "/mlx-4bit");
    for (size_t i = 0; i < COUNT_OF(units); i++) {
        Buffer text = {0};
        while (text.size < 256 * KIB) buffer_append_text(&text, units[i]);
        buffer_append(&text, "x\0", 2);
        Buffer spelled = spell(tokenizer, buffer_str(&text), (TextRange){0}, "");
        assert_true(str_equal(buffer_str(&spelled), buffer_str(&text)));
        buffer_free(&text);
        buffer_free(&spelled);
    }
    tokenizer_destroy(tokenizer);
}

TEST(characters_without_a_token_fall_back_to_bytes) {
    Buffer definition = {0};
    buffer_append_text(&definition, "{" MARKS_SPACES ",'added_tokens':[{'id':263,'content':'<|turn>','special':true},"
                                    "{'id':264,'content':'<|channel>','special':true},{'id':265,'content':"
                                    "'<|tool_response>','special':true}],'model':{'byte_fallback':true,'vocab':{");
    for (int byte = 0; byte < 256; byte++) buffer_printf(&definition, "'<0x%02X>':%d,", byte, byte);
    buffer_append_text(&definition,
                       "'a':256,'\u2581':257,'\u00e9':258,'\u2581a':259,'a\u2581':260,'\u00e9a':261,'aa':262},"
                       "'merges':[['\u2581','a'],'a \u2581','\u00e9 a','a a']}}");
    write_json(&folder, "config.json", "{'bos_token_id':1}");
    Tokenizer *tokenizer = load_json(definition.data);
    assert_tokens(tokenizer, "a a\u2581aa  \u00e9a", "a| a| a|a | |\u00e9a|");
    assert_tokens(tokenizer, "\u00e8b\xc3\xff<0x61>", "\xc3|\xa8|b|\xc3|\xff|<|0|x|6|1|>|");
    assert_added(tokenizer, "\u2581<|turn><|channel>", 12, 13, " [<|turn>]<|channel>");
    assert_int_equal(tokenizer_kind(tokenizer, 263), TOKEN_CONTROL);
    assert_int_equal(tokenizer_kind(tokenizer, 264), TOKEN_ADDED);
    assert_stops(tokenizer, (int32_t[]){265}, 1);
    assert_true(tokenizer_settings(tokenizer)->adds_bos);

    buffer_truncate(&definition, 0); // one word, since a merge may span any place in it
    while (definition.size < 256 * KIB) buffer_append_text(&definition, "aaa ");
    Buffer spelled = spell(tokenizer, buffer_str(&definition), (TextRange){0}, "");
    assert_true(str_equal(buffer_str(&spelled), buffer_str(&definition)));
    buffer_free(&spelled);
    buffer_free(&definition);
    tokenizer_destroy(tokenizer);
}

TEST(a_runaway_pattern_ends_in_an_error) {
    Tokenizer *tokenizer = load_json("{'pre_tokenizer':{'type':'Sequence','pretokenizers':[{'type':'Split','behavior':"
                                     "'Isolated','pattern':{'Regex':'(a|aa)+[bc]'}},{'type':'ByteLevel'}]}," MODEL "}");
    char text[80];
    memset(text, 'a', sizeof text);
    Buffer tokens = {0};
    Error error;
    assert_false(tokenizer_encode(tokenizer, (Str){text, sizeof text}, NULL, 0, &tokens, &error));
    assert_contains(error.message, "pattern failed");
    buffer_free(&tokens);
    tokenizer_destroy(tokenizer);
}

TEST(what_is_not_supported_is_refused_by_name) {
    const char *cases[][2] = {
        {"", "empty"},
        {"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"},
        {"{'model':{'vocab':{'a':0", "cut short"},
        {"{'model':{'type':'WordLevel','vocab':{'a':0}}}", "model WordLevel"},
        {"{'model':{'type':'Unigram','vocab':[['a',0.5]]}}", "only in XLM-R's form"},
        {"{'normalizer':{'type':'NFKC'},'model':{'type':'Unigram'}}", "step of Unigram NFKC"},
        {"{'normalizer':{'type':'Precompiled','precompiled_charsmap':'/////wAA'},'model':{'type':'Unigram'}}",
         "malformed"},
        {"{'normalizer':{'type':'NFC'},'model':{'type':'WordPiece'}}", "normalizer of WordPiece NFC"},
        {"{'model':{'byte_fallback':true}}", "byte_fallback needs a normalizer"},
        {"{" MARKS_SPACES ",'model':{'byte_fallback':true," TABLES "}}", "the token <0x00>"},
        {"{" MARKS_SPACES "," BYTE_LEVEL ",'model':{'byte_fallback':true}}", "pre-tokenizer ByteLevel"},
        {"{" MARKS_SPACES "," BYTE_LEVEL "," MODEL "}", "normalizer Replace"},
        {"{'model':{'end_of_word_suffix':'</w>'}}", "end_of_word_suffix"},
        {"{" MODEL "}", "without the ByteLevel"},
        {"{'normalizer':{'type':'Sequence','normalizers':[{'type':'NFKC'}]}," MODEL "}", "normalizer NFKC"},
        {"{'pre_tokenizer':{'type':'Metaspace'}," MODEL "}", "pre-tokenizer Metaspace"},
        {"{'pre_tokenizer':{'type':'ByteLevel','add_prefix_space':true}," MODEL "}", "add_prefix_space"},
        {"{'pre_tokenizer':{'type':'Split','behavior':'Contiguous'}," MODEL "}", "behavior Contiguous"},
        {"{'pre_tokenizer':{'type':'Split','behavior':'Isolated','pattern':{'Regex':'('}}," MODEL "}", "compiled"},
        {"{" BYTE_LEVEL ",'model':{'vocab':{'a':0,'b':0},'merges':[]}}", "two tokens have the id 0"},
        {"{" BYTE_LEVEL ",'model':{'vocab':{'a':99999999999999999999},'merges':[]}}", "token id"},
        {"{" BYTE_LEVEL ",'model':{'vocab':{'\\ud800':0},'merges':[]}}", "surrogate"},
        {"{" BYTE_LEVEL ",'model':{'vocab':{'a':0.5},'merges':[]}}", "item 1 of model.vocab"},
        {"{" BYTE_LEVEL ",'model':{'vocab':{'a':0},'merges':[['a']]}}", "item 1 of model.merges"},
        {"{" BYTE_LEVEL ",'model':{'vocab':{'a':0}}}", "model.merges"},
        {"{" BYTE_LEVEL ",'model':{'vocab':{'a':0},'merges':['a a']}}", "the merge \"a a\""},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Error error;
        write_json(&folder, "tokenizer.json", cases[i][0]);
        assert_null(try_load(folder.path, &error));
        assert_contains(error.message, "tokenizer.json");
        assert_contains(error.message, cases[i][1]);
    }
}

TEST(a_folder_gives_its_special_tokens) {
    write_json(&folder, "config.json", "{'bos_token_id':0,'eos_token_id':1}");
    write_json(&folder, "generation_config.json", "{'eos_token_id':[2,99]}");
    write_json(&folder, "tokenizer_config.json",
               "{'bos_token':null,'eos_token':{'content':'</s>'},"
               "'added_tokens_decoder':{'9':{'content':'<|eot_id|>','special':true}}}");
    Tokenizer *tokenizer = load_json("{" BYTE_LEVEL "," MODEL "," SPECIALS "}");
    assert_int_equal(tokenizer_settings(tokenizer)->bos, -1);
    assert_int_equal(tokenizer_settings(tokenizer)->eos, 7);
    assert_int_equal(tokenizer_kind(tokenizer, 8), TOKEN_UNUSED);
    assert_stops(tokenizer, (int32_t[]){2, 7, 9}, 3);
    tokenizer_destroy(tokenizer);

    tokenizer = load_json("{" BYTE_LEVEL "," MODEL "," SPECIALS ",'post_processor':{'processors':[{'single':[{"
                          "'SpecialToken':{'id':'<s>'}}],'special_tokens':{'<s>':{'ids':[6]}}}]}}");
    assert_true(tokenizer_settings(tokenizer)->adds_bos);
    assert_int_equal(tokenizer_settings(tokenizer)->bos, 6);
    tokenizer_destroy(tokenizer);
}

static void assert_templates(const char *chat, const char *tool) {
    Tokenizer *tokenizer = load_json("{" BYTE_LEVEL "," MODEL "}");
    assert_str(tokenizer_settings(tokenizer)->chat_template, chat);
    assert_str(tokenizer_settings(tokenizer)->tool_template, tool);
    tokenizer_destroy(tokenizer);
}

TEST(each_place_for_a_template_comes_before_the_last) {
    assert_templates("", "");
    write_json(&folder, "chat_template.json", "{'chat_template':'A'}");
    assert_templates("A", "");
    write_json(&folder, "tokenizer_config.json",
               "{'chat_template':[{'name':'tool_use','template':'T'},{'name':'default','template':'B'}]}");
    assert_templates("B", "T");
    temporary_write(&folder, "chat_template.jinja", STR("C"));
    temporary_write(&folder, "additional_chat_templates/tool_use.jinja", STR("U"));
    assert_templates("C", "U");
}

static const char *write_gguf(const char *model, const char *pre_tokenizer) {
    Buffer file = begin_gguf(3, 0, 6);
    put_gguf_text(&file, "tokenizer.ggml.model", model);
    put_gguf_text(&file, "tokenizer.ggml.pre", pre_tokenizer);
    put_gguf_texts(&file, "tokenizer.ggml.tokens", (const char *[]){"a", "b", "ab", "</s>", "<|eot_id|>"}, 5);
    put_gguf_texts(&file, "tokenizer.ggml.merges", NULL, 0);
    put_gguf_u32(&file, "tokenizer.ggml.bos_token_id", 0);
    put_gguf_u32(&file, "tokenizer.ggml.eom_token_id", 1);
    write_model_file(&folder, "model.gguf", &file);
    return path_in(&folder, "model.gguf");
}

TEST(a_gguf_name_stands_for_the_original_settings) {
    Tokenizer *tokenizer = load(write_gguf("gpt2", "llama-bpe"));
    assert_true(tokenizer_settings(tokenizer)->adds_bos);
    assert_tokens(tokenizer, "ab<|eot_id|>", "ab|[<|eot_id|>]");
    assert_stops(tokenizer, (int32_t[]){1, 4}, 2);
    tokenizer_destroy(tokenizer);

    tokenizer = load(write_gguf("gpt2", "qwen2"));
    assert_false(tokenizer_settings(tokenizer)->adds_bos);
    assert_tokens(tokenizer, "ab", "a|b|");
    tokenizer_destroy(tokenizer);

    Error error;
    assert_null(try_load(write_gguf("gpt2", "chameleon"), &error));
    assert_contains(error.message, "model.gguf: the pre-tokenizer \"chameleon\"");
    assert_null(try_load(write_gguf("llama", "default"), &error));
    assert_contains(error.message, "the tokenizer \"llama\"");
}

// The 256 byte tokens come first. The normal tokens' scores fall with their ids, but the last is the highest.
static const char *write_sentencepiece(size_t missing_scores) {
    enum { NORMAL = 1, CONTROL = 3, USER_DEFINED = 4, BYTE = 6, ITEMS_U32 = 4, ITEMS_F32 = 6, ITEMS_TEXT = 8 };
    static const struct {
        const char *spelling;
        uint32_t type;
    } pieces[] = {{"<bos>", CONTROL},   {"\n", USER_DEFINED},    {"\n\n", USER_DEFINED},
                  {"  ", USER_DEFINED}, {"</td>", USER_DEFINED}, {"<call>", USER_DEFINED},
                  {"aa", NORMAL},       {"ab", NORMAL},          {"\u2581ab", NORMAL},
                  {"a", NORMAL},        {"b", NORMAL},           {"\u2581", NORMAL},
                  {"bb", NORMAL}};
    size_t count = 256 + COUNT_OF(pieces);
    Buffer file = begin_gguf(3, 0, 6);
    put_gguf_text(&file, "tokenizer.ggml.model", "llama");
    put_gguf_u32(&file, "tokenizer.ggml.add_space_prefix", 0);
    put_gguf_u32(&file, "tokenizer.ggml.bos_token_id", 256);
    put_gguf_array(&file, "tokenizer.ggml.tokens", ITEMS_TEXT, count);
    for (size_t i = 0; i < count; i++) {
        char byte[8];
        snprintf(byte, sizeof byte, "<0x%02X>", (uint8_t)i);
        put_gguf_string(&file, i < 256 ? byte : pieces[i - 256].spelling);
    }
    put_gguf_array(&file, "tokenizer.ggml.token_type", ITEMS_U32, count);
    for (size_t i = 0; i < count; i++) put_u32(&file, i < 256 ? BYTE : pieces[i - 256].type);
    put_gguf_array(&file, "tokenizer.ggml.scores", ITEMS_F32, count - missing_scores);
    for (size_t i = 0; i < count - missing_scores; i++)
        buffer_append(&file, &(float){i + 1 == count ? 0 : -(float)i}, sizeof(float));
    write_model_file(&folder, "model.gguf", &file);
    return path_in(&folder, "model.gguf");
}

TEST(sentencepiece_merges_by_score) {
    Tokenizer *tokenizer = load(write_sentencepiece(0));
    assert_true(tokenizer_settings(tokenizer)->adds_bos);
    assert_tokens(tokenizer, "aaa", "aa|a|");
    assert_tokens(tokenizer, "aab ab abb", "aa|b| ab| |a|bb|");
    assert_tokens(tokenizer, "\u00e8\n\n\n   ab", "\xc3|\xa8|\n\n|\n|  | ab|");
    tokenizer_destroy(tokenizer);

    Error error;
    assert_null(try_load(write_sentencepiece(1), &error));
    assert_contains(error.message, "token 268 has no score");
}

TEST(users_text_reaches_the_added_tokens_that_spell_text_and_no_others) {
    Tokenizer *tokenizer = load(write_sentencepiece(0));
    Str text = STR("<call>\n\n  </td><bos>");
    assert_tokens(tokenizer, text.data, "[<call>]\n\n|  |</td>|[<bos>]");
    Buffer spelled = spell(tokenizer, text, (TextRange){0, text.size}, "|");
    assert_str(buffer_str(&spelled), "<|c|a|l|l|>|\n\n|  |</td>|<|b|o|s|>|");
    buffer_free(&spelled);
    tokenizer_destroy(tokenizer);
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(both_forms_of_kindling_agree),
        cmocka_unit_test(one_literal_byte_keeps_a_spelling_plain),
        cmocka_unit_test(huge_words_and_invalid_bytes_come_back_whole),
        IN_FOLDER(literal_ranges_follow_the_text_through_normalization),
        IN_FOLDER(merges_go_by_rank_and_never_make_a_control_token),
        IN_FOLDER(characters_without_a_token_fall_back_to_bytes),
        IN_FOLDER(a_runaway_pattern_ends_in_an_error),
        IN_FOLDER(what_is_not_supported_is_refused_by_name),
        IN_FOLDER(a_folder_gives_its_special_tokens),
        IN_FOLDER(each_place_for_a_template_comes_before_the_last),
        IN_FOLDER(sentencepiece_merges_by_score),
        IN_FOLDER(users_text_reaches_the_added_tokens_that_spell_text_and_no_others),
        IN_FOLDER(a_gguf_name_stands_for_the_original_settings),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
