/* Embeddings, as OpenAI has them, and reranking, as Cohere and Jina have it. */
#include <math.h>
#include <strings.h>

#include "reading.h"

/* A query is sent to the tokenizer again with each piece of the documents. */
enum { MAX_QUERY_BYTES = 64 << 10 };

/* Of a number that is printed, with its comma, and of what surrounds an input's numbers. */
enum { DIGITS_BYTES = 16, ITEM_BYTES = 64 };

/* The state of a Response. */
typedef struct {
    ModelTask task;
    int count, width;
    float *values; /* [count][width] */

    int dimensions;
    bool normalized, base64;

    int top_n;
    Buffer documents; /* that are to be returned: JSON objects, each ended by a NUL */
} Results;

/* Reading */

static const Refusal refusals[] = {
    {"normalize", .neutral = "true"},
    {"use_activation", .neutral = "true"},
    {"embd_normalize", .neutral = "2"},
    {"raw_scores", .neutral = "false"},
    {"embed_dtype", .neutral = "\"float32\""},
    {"output_dtype", .neutral = "\"float\""},
    {"embedding_type", .advice = "use 'encoding_format'"},
    {"endianness", .neutral = "\"native\", \"little\""},
    {"output_dimension", .advice = "use 'dimensions'"},
    {"input_type", .advice = "use 'prompt_name', or put the prefix in the text"},
    {"task", .advice = "use 'prompt_name', or put the prefix in the text"},
    {"late_chunking", .neutral = "false"},
    {"return_multivector", .neutral = "false"},
    {"return_embeddings", .neutral = "false"},
    {"stream", .neutral = "false"},
};

/* vLLM gives a length, Cohere a side, and Jina, Voyage and TEI a flag. */
static void read_truncation(Field body, int context, PoolInputs *inputs) {
    Field limit = field_member(body, "truncate_prompt_tokens");
    Field how = field_member(body, json_member(body.value, "truncate") ? "truncate" : "truncation");
    Field side =
        field_member(body, json_member(body.value, "truncation_side") ? "truncation_side"
                                                                      : "truncation_direction");
    const char *how_name = field_text(how).data, *side_name = field_text(side).data;
    int most = field_count(limit, -1, -1);
    if (!most)
        field_invalid(limit, "must be at least 1, or -1 for the model's limit");
    bool cuts_start = !strcasecmp(how_name, "start") || !strcasecmp(side_name, "left");
    bool cuts_end = !strcasecmp(how_name, "end") || !strcasecmp(side_name, "right");
    bool has_name = !strcasecmp(how_name, "start") || !strcasecmp(how_name, "end");
    if (how.value && !has_name && strcasecmp(how_name, "none") != 0 &&
        !field_is(how, json_type_boolean))
        field_invalid(how, "must be true, false, 'NONE', 'START' or 'END'");
    if (side.value && strcasecmp(side_name, "left") != 0 && strcasecmp(side_name, "right") != 0)
        field_invalid(side, "must be 'left' or 'right'");
    if (cuts_start && cuts_end)
        field_invalid(side, "contradicts '%s'", how.path);

    inputs->settings.max_tokens = most > 0 ? MIN(most, context) : context;
    if (limit.value || has_name || inputs->settings.max_document_tokens ||
        (field_is(how, json_type_boolean) && json_is_true(how.value)))
        inputs->settings.truncation = cuts_start ? TRUNCATE_START : TRUNCATE_END;
}

static void read_prompt_name(Field name, EncodeBatch *settings) {
    Span text = field_text(name);
    if (text.length >= sizeof settings->prompt_name || strlen(text.data) < text.length)
        field_invalid(name, "may be at most %zu bytes long, with no NUL",
                      sizeof settings->prompt_name - 1);
    else
        memcpy(settings->prompt_name, text.data, text.length);
}

/* What the two routes share. */
static Results *begin_reading(Reading *reading, ModelTask task) {
    const Capabilities *model = reading->model;
    Request *request = reading->request;
    for (size_t i = 0; i < COUNT_OF(refusals); i++)
        refusal_check(reading->body, &refusals[i]);
    priority_read(reading);
    request->kind = PROMPT_POOLED;
    read_truncation(reading->body, model->context, &request->inputs);
    Results results = {task, .width = model->width, .normalized = model->normalized};
    return reading->response->state = xmemdup(&results, sizeof results);
}

/* `printed` is the most bytes that the response has for one input. */
static void end_reading(Reading *reading, Results *results, size_t printed) {
    PoolInputs *inputs = &reading->request->inputs;
    if (!field_ok(reading->body))
        return;
    size_t count = (size_t)inputs->count, values = count * (size_t)results->width * sizeof(float);
    size_t ids = inputs->ids.count, most = (size_t)inputs->settings.max_tokens;
    /* A token is at least a byte, and a prompt adds a few. */
    for (int i = 0; i < inputs->count && inputs->lengths; i++)
        ids += MIN(most, inputs->lengths[i] + inputs->instruction.length + inputs->query.length +
                             ITEM_BYTES);
    inputs->bytes = ids * sizeof(int32_t) + values + count * (printed + ITEM_BYTES);
    if (inputs->bytes > MAX_POOLED_BYTES) {
        *reading->body.fault = fault_of(
            FAULT_TOO_LARGE,
            "These %d inputs and their results could take more than %d MiB of memory. Send "
            "about %zu in a request.",
            inputs->count, MAX_POOLED_BYTES >> 20,
            count * MAX_POOLED_BYTES / inputs->bytes * 9 / 10);
        return;
    }
    results->count = inputs->count;
    inputs->width = results->width;
    inputs->values = results->values = xmalloc(MAX(values, 1));
}

/* Makes an input of what has been added to the texts since they were `start` bytes long. */
static void end_text(PoolInputs *inputs, size_t start) {
    inputs->lengths = array_grow(inputs->lengths, (size_t)inputs->count, sizeof *inputs->lengths);
    inputs->lengths[inputs->count++] = (uint32_t)(inputs->texts.length - start);
}

static void add_text(PoolInputs *inputs, Field text) {
    size_t start = inputs->texts.length;
    field_require(text, json_type_string);
    text_add(&inputs->texts, field_text(text));
    end_text(inputs, start);
}

/* Token ids. LangChain sends tiktoken's unless it is told not to, and most of those are ids of any
 * model. So ids count as the model's own only between its special tokens, or if the request says
 * what to do about those. */

static bool has_ids_at(Field list, size_t at, const int32_t *ids, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!json_is_number(json_item(list.value, at + i)) ||
            json_object_get_double(json_item(list.value, at + i)) != ids[i])
            return false;
    return true;
}

static void add_ids(const Reading *reading, Field list) {
    const VocabularyInfo *info = reading->model->vocabulary;
    PoolInputs *inputs = &reading->request->inputs;
    Field flag = field_member(reading->body, "add_special_tokens");
    if (!field_require(list, json_type_array))
        return;
    size_t count = json_count(list.value), leading = info->leading_tokens_count,
           trailing = info->trailing_tokens_count;
    bool is_framed = leading + trailing > 0 && count >= leading + trailing &&
                     has_ids_at(list, 0, info->leading_tokens, leading) &&
                     has_ids_at(list, count - trailing, info->trailing_tokens, trailing);
    if (!count)
        field_invalid(list, "must not be empty");
    if (!is_framed && !flag.value)
        field_invalid(list,
                      "lacks this model's special tokens, so it may hold the ids of another "
                      "tokenizer. Send text: in LangChain, OpenAIEmbeddings(check_embedding_ctx_"
                      "length=False). For ids that are this model's, set 'add_special_tokens'");
    if (!is_framed && !field_flag(flag, false))
        leading = trailing = 0;

    size_t first = is_framed ? leading : 0, end = count - (is_framed ? trailing : 0);
    size_t full = leading + end - first + trailing, most = (size_t)inputs->settings.max_tokens;
    size_t excess = full - MIN(full, most), start = inputs->ids.count;
    if (excess < end - first && inputs->settings.truncation == TRUNCATE_START)
        first += excess;
    else if (excess < end - first && inputs->settings.truncation == TRUNCATE_END)
        end -= excess;
    ids_add(&inputs->ids, info->leading_tokens, leading);
    for (size_t i = first; i < end && field_ok(list); i++)
        ids_push(&inputs->ids,
                 (int32_t)field_integer(field_item(list, i), 0, reading->model->vocab_limit - 1));
    ids_add(&inputs->ids, info->trailing_tokens, trailing);
    int32_t length = (int32_t)(inputs->ids.count - start);
    inputs->headers = array_grow(inputs->headers, (size_t)inputs->count, sizeof *inputs->headers);
    inputs->headers[inputs->count++] = (InputHeader){length, length, (int32_t)full};
}

void embeddings_read(Reading *reading) {
    Field body = reading->body, input = field_member(body, "input");
    Field format = field_member(body, "encoding_format");
    Field prompt = field_typed(body, "prompt_name", json_type_string);
    PoolInputs *inputs = &reading->request->inputs;
    Results *results = begin_reading(reading, TASK_EMBED);
    read_prompt_name(prompt, &inputs->settings);
    results->dimensions =
        field_int(field_member(body, "dimensions"), 1, results->width, results->width);
    results->base64 = field_equals(format, "base64");
    if (format.value && !results->base64 && !field_equals(format, "float"))
        field_invalid(format, "must be 'float' or 'base64'");

    json_object *first = json_item(input.value, 0);
    bool is_text =
        field_is(input, json_type_string) || json_object_is_type(first, json_type_string);
    inputs->is_single = field_is(input, json_type_string) || json_is_number(first);
    if (!inputs->is_single && !is_text && !json_object_is_type(first, json_type_array))
        field_invalid(input, "must be a string, an array of token ids, or an array of one or more "
                             "of either");
    if (is_text)
        refusal_check(body, &(Refusal){"add_special_tokens", .neutral = "true"});
    else
        refusal_check(body, &(Refusal){"prompt_name", .advice = "it goes with text, not with ids"});
    if (inputs->is_single)
        is_text ? add_text(inputs, input) : add_ids(reading, input);
    for (Field item = {0}; !inputs->is_single && field_next(input, &item);)
        is_text ? add_text(inputs, item) : add_ids(reading, item);
    size_t dimensions = (size_t)results->dimensions;
    end_reading(reading, results,
                results->base64 ? CEIL_DIV(dimensions * sizeof(float), 3) * 4
                                : dimensions * DIGITS_BYTES);
}

/* An object's text is its "text", or else what Cohere's `rank_fields` names. */
static void add_document(PoolInputs *inputs, Field document, Field keys) {
    if (!field_is(document, json_type_object) || field_is_empty(keys)) {
        add_text(inputs,
                 field_is(document, json_type_object) ? field_member(document, "text") : document);
        return;
    }
    size_t start = inputs->texts.length;
    for (Field key = {0}; field_next(keys, &key) && field_require(key, json_type_string);) {
        Field member = field_member(document, field_text(key).data);
        if (!member.value)
            field_invalid(member, "is required, as 'rank_fields' names it");
        if (json_count(keys.value) > 1)
            buffer_printf(&inputs->texts, "%s%s: ", key.next > 1 ? "\n" : "", field_text(key).data);
        text_add(&inputs->texts, field_is(member, json_type_string) ? field_text(member)
                                                                    : compact_json(member.value));
        if (inputs->texts.length > MAX_POOLED_BYTES) /* as a key may be named again and again */
            field_fail(keys, FAULT_TOO_LARGE, "makes the documents too long");
    }
    end_text(inputs, start);
}

static void read_query(Field field, Buffer *out) {
    if (field_text(field).length > MAX_QUERY_BYTES)
        field_invalid(field, "may be at most %d bytes long", MAX_QUERY_BYTES);
    text_add(out, field_text(field));
}

void rerank_read(Reading *reading) {
    Field body = reading->body, documents = field_member(body, "documents");
    PoolInputs *inputs = &reading->request->inputs;
    inputs->settings.has_query = true;
    inputs->settings.max_document_tokens =
        field_count(field_member(body, "max_tokens_per_doc"), 0, 0);
    Results *results = begin_reading(reading, TASK_RERANK);
    Field query = field_member(body, "query");
    if (field_is(query, json_type_object)) /* Jina's */
        query = field_member(query, "text");
    field_require(query, json_type_string);
    read_query(query, &inputs->query);
    read_query(field_typed(body, "instruction", json_type_string), &inputs->instruction);
    refusal_check(body, &(Refusal){"add_special_tokens", .neutral = "true"});
    /* `top_k` is Voyage's, and 0 is vLLM's "all". */
    results->top_n =
        field_count(field_member(body, "top_n"), 0, field_count(field_member(body, "top_k"), 0, 0));
    bool returns = field_flag(field_member(body, "return_documents"), false);
    Field keys = field_typed(body, "rank_fields", json_type_array);
    field_require(documents, json_type_array);
    for (Field document = {0}; field_next(documents, &document);) {
        add_document(inputs, document, keys);
        if (!returns)
            continue;
        json_printf(&results->documents,
                    field_is(document, json_type_object) ? "%s" : "{'text':%s}",
                    compact_json(document.value).data);
        buffer_add_byte(&results->documents, '\0');
    }
    end_reading(reading, results, ITEM_BYTES);
}

/* Writing */

static void add_base64(Buffer *out, const uint8_t *bytes, size_t count) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    char *text = buffer_extend(out, CEIL_DIV(count, 3) * 4);
    for (size_t at = 0; at < count; at += 3) {
        size_t taken = MIN(count - at, 3);
        uint32_t bits = 0;
        for (size_t i = 0; i < taken; i++)
            bits |= (uint32_t)bytes[at + i] << (16 - 8 * i);
        for (size_t i = 0; i < 4; i++)
            *text++ = (char)(i <= taken ? digits[bits >> (18 - 6 * i) & 63] : '=');
    }
}

/* With a comma, and the nine digits that read back as the same float. printf() would take a tenth
 * as long as a small encoder does. */
static void add_number(Buffer *out, float value) {
    double size = fabsf(value), scale = 10;
    if (!(size >= 1e-4 && size < 1e7)) {
        buffer_printf(out, "%.9g,", value);
        return;
    }
    int places = 1;
    for (; size * scale < 1e8; places++)
        scale *= 10;
    char text[DIGITS_BYTES], *end = text + sizeof text, *at = end;
    *--at = ',';
    for (long digits = lround(size * scale); digits || places >= 0; digits /= 10) {
        *--at = (char)('0' + digits % 10);
        if (--places == 0)
            *--at = '.';
    }
    if (value < 0)
        *--at = '-';
    buffer_add(out, at, (size_t)(end - at));
}

/* The leading dimensions of a vector of length 1 are scaled to that again. */
static void shorten(const Results *results, float *vector) {
    if (results->dimensions == results->width || !results->normalized)
        return;
    double squares = 0;
    for (int i = 0; i < results->dimensions; i++)
        squares += (double)vector[i] * vector[i];
    for (int i = 0; i < results->dimensions && squares > 0; i++)
        vector[i] = (float)(vector[i] / sqrt(squares));
}

static void write_embeddings(const Results *results, Buffer *out) {
    json_printf(out, "'object':'list','data':[");
    for (int index = 0; index < results->count; index++) {
        float *vector = results->values + (size_t)index * (size_t)results->width;
        shorten(results, vector);
        json_printf(out, "{'object':'embedding','index':%d,'embedding':", index);
        buffer_add_byte(out, results->base64 ? '"' : '[');
        if (results->base64)
            add_base64(out, (const uint8_t *)vector, (size_t)results->dimensions * sizeof *vector);
        for (int i = 0; i < results->dimensions && !results->base64; i++)
            add_number(out, vector[i]);
        json_printf(out, results->base64 ? "\"}," : "]},");
    }
    json_printf(out, "],");
}

typedef struct {
    float score;
    int index;
    const char *document;
} Ranked;

static int compare_ranked(const void *first, const void *second) {
    const Ranked *a = first, *b = second;
    return a->score != b->score ? (a->score < b->score ? 1 : -1) : a->index - b->index;
}

static void write_ranking(const Results *results, Buffer *out) {
    AUTO_FREE Ranked *ranking = xcalloc((size_t)results->count + 1, sizeof *ranking);
    const char *document = results->documents.data;
    for (int i = 0; i < results->count; i++) {
        ranking[i] = (Ranked){results->values[i], i, document};
        document = document ? document + strlen(document) + 1 : NULL;
    }
    qsort(ranking, (size_t)results->count, sizeof *ranking, compare_ranked);
    json_printf(out, "'results':[");
    for (int i = 0; i < results->count && (i < results->top_n || !results->top_n); i++) {
        json_printf(out, "{'index':%d,'relevance_score':%.9g,", ranking[i].index, ranking[i].score);
        if (ranking[i].document)
            json_printf(out, "'document':%s", ranking[i].document);
        json_printf(out, "},");
    }
    json_printf(out, "],");
}

static void write_pooled(const Response *response, const Usage *usage, Buffer *out) {
    const Results *results = response->state;
    bool embeds = results->task == TASK_EMBED;
    json_printf(out, "{'id':'%s-" ID_FORMAT "','model':'%s',", embeds ? "embd" : "rerank",
                response->id, response->model);
    (embeds ? write_embeddings : write_ranking)(results, out);
    if (!embeds) /* Cohere's */
        json_printf(out, "'meta':{'tokens':{'input_tokens':%d}},", usage->prompt_tokens);
    json_printf(out, "'usage':{'prompt_tokens':%d,'total_tokens':%d}}", usage->prompt_tokens,
                usage->prompt_tokens);
}

static void free_state(const Response *response) {
    Results *results = response->state;
    free(results->values);
    buffer_free(&results->documents);
    free(results);
}

const Dialect pooling_dialect = {
    .write_fault = openai_write_fault, .write_pooled = write_pooled, .free_state = free_state};
