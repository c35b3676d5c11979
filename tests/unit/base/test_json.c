#include "base/allowance.h"
#include "base/json/writer.h"
#include "support/testing.h"

static void assert_rewritten(const char *text, const char *expected) {
    Arena arena = {0};
    Buffer out = {0};
    Error error;
    const Json *value = json_parse(&arena, str_from(text), &error);
    assert_ok(value, error);
    json_put_value(&(JsonWriter){.out = &out}, NULL, value);
    assert_str(buffer_str(&out), expected);
    buffer_free(&out);
    arena_free(&arena);
}

static Error refusal(Str text) {
    Arena arena = {0};
    Error error = {0};
    if (json_parse(&arena, text, &error)) fail_msg("accepted %.*s", STR_ARGS(text));
    arena_free(&arena);
    return error;
}

TEST(keeps_order_and_spelling) {
    const char *text = "{\"z\":[1.10,1e3,-7,123456789012345678901234567890],\"a\":\"\\u0000\\n\\\"é\",\"\":null}";
    assert_rewritten(text, text);
    assert_rewritten("\xef\xbb\xbf 5\r\n", "5");
    assert_rewritten("\"\\ud876\\udc00\"", "\"\xf0\xad\xa0\x80\"");
    assert_rewritten("null", "null");
    assert_rewritten("[-0,-0.0,1E-000,-9223372036854775809]", "[0,-0.0,1E-000,-9223372036854775809]");
    assert_rewritten("\"\\ud83d\\ude00\\ud83d\\/\"", "\"😀\xef\xbf\xbd/\"");
    assert_rewritten("{\"a\":1,\"a\":2}", "{\"a\":2}");
}

TEST(refuses_what_is_not_json) {
    const char *const texts[] = {"",     "NaN",  "[1,]",  "{'a':1}",  "01",       "1.",        "[1] 2",
                                 "\"a",  "\"\\", "1e999", "\"\xff\"", "\"a\nb\"", "/* */ 1",   "{\"a\\u0000\":1}",
                                 "True", "[",    "]",     "{\"a\"}",  "[1 2]",    "{\"a\":1,}"};
    for (size_t i = 0; i < COUNT_OF(texts); i++) assert_int_equal(refusal(str_from(texts[i])).status, STATUS_INVALID);
}

TEST(a_repeated_key_keeps_its_first_place_and_its_last_value) {
    assert_rewritten("{\"b\":1,\"a\":2,\"b\":[3],\"c\":4,\"\\u0062\":5,\"a\":6}", "{\"b\":5,\"a\":6,\"c\":4}");
}

TEST(only_lone_surrogates_are_replaced) {
    assert_rewritten("{\"\\uDC00\":\"\\uD83D\\uD83D\\uDE00\\ude00\"}",
                     "{\"\xef\xbf\xbd\":\"\xef\xbf\xbd😀\xef\xbf\xbd\"}");
    assert_rewritten("\"\\\\ud83d\\\\\\ud83d\"", "\"\\\\ud83d\\\\\xef\xbf\xbd\"");
    assert_int_equal(refusal(STR("\"\\ud8zz\"")).status, STATUS_INVALID);
    assert_int_equal(refusal(STR("\"\\ud8")).status, STATUS_INVALID);
}

TEST(errors_name_the_place) {
    Error error = refusal(STR("[\"\\ud83d\",12,x]"));
    assert_contains(error.message, "at byte 13");
    error = refusal(STR("{\"a\":[1,"));
    assert_contains(error.message, "at byte 8: the text is cut short");
    error = refusal(STR(" \n"));
    assert_contains(error.message, "empty");
}

TEST(limits_the_count_of_objects) {
    Buffer text = {0};
    for (int i = 0; i <= JSON_OBJECTS_MAX; i++) buffer_append_text(&text, i ? ",{}" : "[{}");
    buffer_append_char(&text, ']');
    assert_int_equal(refusal(buffer_str(&text)).status, STATUS_TOO_LARGE);
    buffer_free(&text);
}

static size_t room_bytes, peak_bytes;

static bool covers(Allowance *allowance, size_t bytes) {
    (void)allowance;
    peak_bytes = MAX(peak_bytes, bytes);
    return bytes <= room_bytes;
}

TEST(the_parser_is_charged_to_the_allowance) {
    enum { COUNT = 20000 };
    Buffer text = {0};
    for (int i = 0; i < COUNT; i++) buffer_append_text(&text, i ? ",1" : "[1");
    buffer_append_char(&text, ']');
    bool is_parsed = false;
    for (room_bytes = 0; !is_parsed; room_bytes += 16 * KIB) {
        Allowance allowance = {.covers = covers};
        Arena arena = {0};
        Error error;
        allowance_enter(&allowance);
        is_parsed = json_parse(&arena, buffer_str(&text), &error);
        size_t kept = arena.reserved;
        arena_free(&arena);
        allowance_enter(NULL);
        assert_int_equal(allowance.used, 0);
        assert_true(is_parsed ? peak_bytes >= kept + (size_t)COUNT * 16 : error.status == STATUS_NO_MEMORY);
    }
    buffer_free(&text);
}

TEST(limits_nesting) {
    char text[2 * JSON_DEPTH_MAX + 2] = "";
    memset(text, '[', JSON_DEPTH_MAX + 1);
    Error error = refusal(str_from(text));
    assert_contains(error.message, "nested more than 256");
    text[JSON_DEPTH_MAX] = '1';
    memset(text + JSON_DEPTH_MAX + 1, ']', JSON_DEPTH_MAX);
    assert_rewritten(text, text);
    text[JSON_DEPTH_MAX] = '[';
    text[2 * JSON_DEPTH_MAX + 1] = ']';
    error = refusal((Str){text, sizeof text});
    assert_contains(error.message, "nested more than 256");
}

TEST(compares_values) {
    Arena arena = {0};
    Error error;
    const Json *list = json_parse(
        &arena, STR("[{\"a\":5e3,\"b\":[]},{\"b\":[],\"a\":5000},{\"a\":5000,\"c\":[]},9223372036854775807]"), &error);
    assert_true(json_equal(json_at(list, 0), json_at(list, 1)));
    assert_false(json_equal(json_at(list, 1), json_at(list, 2)));
    assert_int_equal(json_integer_or(json_get(json_at(list, 0), "a"), 0), 5000);
    assert_int_equal(json_integer_or(json_at(list, 3), 0), INT64_MAX);
    arena_free(&arena);
}

TEST(writes_valid_text_and_exact_numbers) {
    Buffer out = {0};
    JsonWriter writer = {.out = &out};
    json_begin_array(&writer, NULL);
    json_put_string(&writer, NULL, STR("a\xe2\x82\x1b\xc0"));
    json_put_number(&writer, NULL, 0.1F);
    json_put_number(&writer, NULL, 0.1);
    json_put_number(&writer, NULL, __builtin_inf());
    json_end_array(&writer);
    assert_str(buffer_str(&out), "[\"a\xef\xbf\xbd\\u001b\xef\xbf\xbd\",0.10000000149011612,0.1,null]");
    buffer_free(&out);
}

static bool begins_with_f(Str start) {
    return start.data[0] == 'F';
}

// Long strings of every kind, in any place, and now and then with a byte that breaks the syntax.
static void write_random_text(Random *random, Buffer *text) {
    static const char *const insides[] = {"", "", "", "\\n", "\\\"", "\\\\", "é", "\\ud800", "\n", "\xff"};
    static const char *const joints[] = {",", ",", ",", " , ", ",\"\",", "],[", ",{\"k\":0},", ":"};
    buffer_append_text(text, "[[");
    for (int count = random_below(random, 5); count >= 0; count--) {
        bool is_key = random_below(random, 6) == 0;
        buffer_printf(text, "%s\"%c%*d%s%*d\"%s%s", is_key ? "{" : "", "FFG"[random_below(random, 3)],
                      random_below(random, 1500), 0, insides[random_below(random, COUNT_OF(insides))],
                      random_below(random, 600), 1, is_key ? " :1}" : "",
                      count ? joints[random_below(random, COUNT_OF(joints))] : "]]");
    }
    if (random_below(random, 8) == 0) buffer_truncate(text, (size_t)random_below(random, (int)text->size));
}

TEST(parsing_around_files_changes_no_value_and_no_error) {
    Random random = {1};
    size_t lent_count = 0;
    for (int i = 0; i < 2000; i++) {
        Arena arena = {0};
        Buffer text = {0}, lent = {0};
        Error expected_error, error;
        write_random_text(&random, &text);
        const Json *expected = json_parse(&arena, buffer_str(&text), &expected_error);
        JsonCensus census = json_find_files(buffer_str(&text), begins_with_f, &lent);
        assert_int_equal(census.values, json_census(buffer_str(&text)).values);
        for (int again = 0; again < 2; again++) {
            assert_true(json_equal(json_parse_around(&arena, buffer_str(&text), &lent, &error), expected));
            if (!expected) assert_string_equal(error.message, expected_error.message);
        }
        lent_count += expected ? BUFFER_COUNT(&lent, Str) : 0;
        buffer_free(&text);
        buffer_free(&lent);
        arena_free(&arena);
    }
    assert_true(lent_count > 100);
}

TEST(files_are_found_in_a_text_that_threads_share) {
    Random random = {2};
    Buffer text = {0}, lent = {0};
    size_t plain_count = 0;
    while (text.size < 9 * MIB) {
        bool is_plain = random_below(&random, 2);
        buffer_printf(&text, "%c\"F%*d%s%*d\"", text.size ? ',' : '[', 1024 + random_below(&random, 300000), 0,
                      is_plain ? "" : "\\n", random_below(&random, 300000), 1);
        plain_count += is_plain;
    }
    buffer_append_char(&text, ']');
    Arena arena = {0};
    Error error;
    const Json *expected = json_parse(&arena, buffer_str(&text), &error);
    assert_ok(expected, error);
    json_find_files(buffer_str(&text), begins_with_f, &lent);
    assert_int_equal(BUFFER_COUNT(&lent, Str), plain_count);
    assert_true(json_equal(json_parse_around(&arena, buffer_str(&text), &lent, &error), expected));
    buffer_free(&text);
    buffer_free(&lent);
    arena_free(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(keeps_order_and_spelling),
        cmocka_unit_test(refuses_what_is_not_json),
        cmocka_unit_test(a_repeated_key_keeps_its_first_place_and_its_last_value),
        cmocka_unit_test(only_lone_surrogates_are_replaced),
        cmocka_unit_test(errors_name_the_place),
        cmocka_unit_test(limits_the_count_of_objects),
        cmocka_unit_test(the_parser_is_charged_to_the_allowance),
        cmocka_unit_test(limits_nesting),
        cmocka_unit_test(parsing_around_files_changes_no_value_and_no_error),
        cmocka_unit_test(files_are_found_in_a_text_that_threads_share),
        cmocka_unit_test(compares_values),
        cmocka_unit_test(writes_valid_text_and_exact_numbers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
