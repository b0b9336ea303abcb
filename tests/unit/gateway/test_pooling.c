#include <math.h>

#include "base/random.h"
#include "dialects.h"

enum { FIRST = 98, LAST = 99 }; /* the special tokens */

static bool read_as(ModelTask task, RequestReader *read, const char *body) {
    static const VocabularyInfo vocabulary = {.leading_tokens_count = 1,
                                              .leading_tokens = {FIRST},
                                              .trailing_tokens_count = 1,
                                              .trailing_tokens = {LAST}};
    trial_model.context = 5;
    trial_model.width = task == TASK_EMBED ? 3 : 1;
    trial_model.normalized = true;
    trial_model.vocabulary = &vocabulary;
    return trial_read(&pooling_dialect, read, body);
}

#define embed(body) read_as(TASK_EMBED, embeddings_read, "{" body "}")
#define rerank(body) read_as(TASK_RERANK, rerank_read, "{'query': 'q', " body "}")

static const char *answer_with(const float *values, size_t count) {
    memcpy(trial.request.inputs.values, values, count * sizeof *values);
    return trial_send(&(Event){.kind = EVENT_POOLED, .usage = &(Usage){.prompt_tokens = 7}});
}

TEST(vectors_are_written_as_numbers_or_base64_and_shortened_to_a_length_of_one) {
    static const float values[] = {0.1f, -2, 3e-9f, 0.375f, 0.5f, 0.78f};
    ck_assert(embed("'input': ['a', ''], 'priority': -3"));
    ck_assert_int_eq(trial.request.priority, -3);
    assert_contains(answer_with(values, 6),
                    "'index':0,'embedding':[0.100000001,-2.00000000,3.00000003e-09]}");
    assert_contains(trial.out.data, "'usage':{'prompt_tokens':7,'total_tokens':7}");
    ck_assert(embed("'input': 'a', 'dimensions': 2"));
    assert_contains(answer_with(values + 3, 3), "[0.600000024,0.800000012]");
    static const char *const texts[] = {"'AACAPw=='", "'mpkZP83MTD8='", "'AADAPgAAAD8Urkc/'"};
    for (int dimensions = 1; dimensions <= 3; dimensions++) {
        AUTO_FREE char *body =
            xasprintf("{'input': 'a', 'encoding_format': 'base64', 'dimensions': %d}", dimensions);
        ck_assert(read_as(TASK_EMBED, embeddings_read, body));
        assert_contains(answer_with(values + 3, 3), texts[dimensions - 1]);
    }
}

TEST(a_number_of_any_size_reads_back_as_the_same_float) {
    enum { COUNT = 20000 };
    static float values[COUNT] = {0, -1e-4f, -1.00000005e-4f, 0.99999994f, 1, -9999999, 1e7f};
    Random random = {.seed = 1};
    for (int i = 7; i < COUNT; i++)
        values[i] =
            ldexpf(random_below(&random, 1 << 25) - (1 << 24), random_below(&random, 60) - 50);
    ck_assert(embed("'input': 'a'"));
    trial_model.width = COUNT;
    ck_assert(trial_read(&pooling_dialect, embeddings_read, "{'input': 'a'}"));
    char *at = strstr(answer_with(values, COUNT), "'embedding':[") + strlen("'embedding':");
    for (int i = 0; i < COUNT; i++)
        ck_assert_float_eq(strtof(at + 1, &at), values[i]);
}

static const struct {
    const char *members;
    int32_t ids[7]; /* ended by 0 */
} id_cases[] = {
    {"'input': [98, 1, 99]", {98, 1, 99}},
    {"'input': [[98, 1, 99], [98, 99]], 'add_special_tokens': true", {98, 1, 99, 98, 99}},
    {"'input': [1, 2], 'add_special_tokens': true", {98, 1, 2, 99}},
    {"'input': [1, 2], 'add_special_tokens': false", {1, 2}},
    {"'input': [98, 1, 2, 3, 4, 99]", {98, 1, 2, 3, 4, 99}}, /* for the scheduler to refuse */
    {"'input': [98, 1, 2, 3, 4, 99], 'truncate_prompt_tokens': -1", {98, 1, 2, 3, 99}},
    {"'input': [98, 1, 2, 3, 4, 99], 'truncate_prompt_tokens': 3", {98, 1, 99}},
    {"'input': [98, 1, 2, 3, 4, 99], 'truncate': 'START'", {98, 2, 3, 4, 99}},
    {"'input': [98, 1, 2, 3, 4, 99], 'truncate': true, 'truncation_direction': 'Left'",
     {98, 2, 3, 4, 99}},
};

TEST_EACH(ids_keep_their_special_tokens, COUNT_OF(id_cases)) {
    AUTO_FREE char *body = xasprintf("{%s}", id_cases[_i].members);
    ck_assert_msg(read_as(TASK_EMBED, embeddings_read, body), "%s", trial.fault.error.text);
    const IdList *ids = &trial.request.inputs.ids;
    ck_assert_int_eq(id_cases[_i].ids[ids->count], 0);
    ck_assert_mem_eq(ids->ids, id_cases[_i].ids, ids->count * sizeof *ids->ids);
}

TEST(documents_come_back_best_first_and_as_they_were_sent) {
    ck_assert(rerank("'documents': ['a', {'text': 'b\\u0000', 'id': 1}, 'c', 'd'], 'top_n': 3,"
                     "'return_documents': true"));
    ck_assert(trial.request.inputs.lengths[1] == 2 && trial.request.inputs.texts.length == 5);
    assert_contains(answer_with((float[]){0.25f, 0.5f, 0.125f, 0.25f}, 4),
                    "'results':[{'index':1,'relevance_score':0.5,'document':{'text':'b\\u0000',"
                    "'id':1}},{'index':0,'relevance_score':0.25,'document':{'text':'a'}},"
                    "{'index':3,'relevance_score':0.25,'document':{'text':'d'}}]");
    ck_assert(rerank("'documents': [], 'return_documents': true"));
    assert_contains(answer_with((float[]){0}, 0), "'results':[]");
}

TEST(coheres_fields_choose_the_text_and_ask_for_truncation) {
    ck_assert(rerank("'documents': [{'title': 't', 'year': 1999, 'text': 'x'}],"
                     "'rank_fields': ['title', 'year'], 'max_tokens_per_doc': 9"));
    const PoolInputs *inputs = &trial.request.inputs;
    ck_assert_str_eq(inputs->texts.data, "title: t\nyear: 1999");
    ck_assert(inputs->settings.truncation == TRUNCATE_END &&
              inputs->settings.max_document_tokens == 9);
}

static const struct {
    ModelTask task;
    const char *members, *field, *text;
} refused[] = {
    {TASK_EMBED, "'input': []", "input", "must be a string"},
    {TASK_EMBED, "'input': ['a', 1]", "input[1]", "must be a string"},
    {TASK_EMBED, "'input': [[98, 99], 'a']", "input[1]", "must be an array"},
    {TASK_EMBED, "'input': [[]]", "input[0]", "must not be empty"},
    {TASK_EMBED, "'input': [98, 100, 99]", "input[1]", "from 0 to 99"},
    {TASK_EMBED, "'input': ['98', 1, 99]", "input[1]", "must be a string"},
    {TASK_EMBED, "'input': [['98', 1, 99]]", "input[0]", "special tokens"},
    {TASK_EMBED, "'input': [[15339, 1917]]", "input[0]", "check_embedding_ctx_length=False"},
    {TASK_EMBED, "'input': [[1, 2, 99]]", "input[0]", "special tokens"},
    {TASK_EMBED, "'input': 'a', 'add_special_tokens': false", "add_special_tokens", "true"},
    {TASK_EMBED, "'input': 'a', 'dimensions': 4", "dimensions", "from 1 to 3"},
    {TASK_EMBED, "'input': 'a', 'encoding_format': 'int8'", "encoding_format", "base64"},
    {TASK_EMBED, "'input': 'a', 'truncate': 'middle'", "truncate", "START"},
    {TASK_EMBED, "'input': 'a', 'truncate_prompt_tokens': 0", "truncate_prompt_tokens", "-1"},
    {TASK_EMBED, "'input': 'a', 'input_type': 'query'", "input_type", "prompt_name"},
    {TASK_EMBED, "'input': 'a', 'priority': 'high'", "priority", "integer"},
    {TASK_RERANK, "'documents': ['a']", "query", "required"},
    {TASK_RERANK, "'query': 'q', 'documents': [{'image': 'a'}]", "documents[0].text", "required"},
    {TASK_RERANK, "'query': 'q', 'documents': ['a'], 'top_n': -1", "top_n", "at least 0"},
};

TEST_EACH(a_bad_field_is_named, COUNT_OF(refused)) {
    AUTO_FREE char *body = xasprintf("{%s}", refused[_i].members);
    ModelTask task = refused[_i].task;
    ck_assert(!read_as(task, task == TASK_EMBED ? embeddings_read : rerank_read, body));
    ck_assert_str_eq(trial.fault.field, refused[_i].field);
    assert_contains(trial.fault.error.text, refused[_i].text);
}

TEST(results_that_would_take_too_much_memory_are_refused_before_any_is_made) {
    Buffer body = {0};
    buffer_add_text(&body, "{'input': [''");
    for (int i = 0; i < 20000; i++)
        buffer_add_text(&body, ",''");
    buffer_add_text(&body, "]}");
    ck_assert(read_as(TASK_EMBED, embeddings_read, body.data));
    trial_model.width = 1024;
    ck_assert(!trial_read(&pooling_dialect, embeddings_read, body.data));
    ck_assert_int_eq(trial.fault.kind, FAULT_TOO_LARGE);
    buffer_free(&body);
}

TEST(every_dialect_reads_a_priority) {
#define BODY(members) "{'priority': -7, 'max_tokens': 1, " members "}"
#define MESSAGES "'messages': [{'role': 'user', 'content': 'a'}]"
    ck_assert(trial_read(&openai_dialect, openai_read_chat, BODY(MESSAGES)) &&
              trial.request.priority == -7);
    ck_assert(trial_read(&openai_dialect, openai_read_completion, BODY("'prompt': 'a'")) &&
              trial.request.priority == -7);
    ck_assert(trial_read(&responses_dialect, responses_read, BODY("'input': 'a'")) &&
              trial.request.priority == -7);
    ck_assert(trial_read(&anthropic_dialect, anthropic_read_message, BODY(MESSAGES)) &&
              trial.request.priority == -7);
}
