#include "dialects.h"

/* The first 26 bytes of a PNG of 3 x 2 pixels, which end with FB FF. */
#define PNG "iVBORw0KGgoAAAANSUhEUgAAAAMAAAAC+/8="
#define URL "'data:image/png;base64," PNG "'"
#define USER(parts) "{'messages': [{'role': 'user', 'content': [" parts "]}]}"

static bool read_chat(const char *body) {
    trial_model.takes_images = true;
    return trial_read(&openai_dialect, openai_read_chat, body);
}

static const char *const spellings[] = {
    USER("{'type': 'image_url', 'image_url': {'url': " URL ", 'detail': 'low'}}"),
    USER("{'type': 'image_url', 'image_url': " URL "}"),
    USER("{'type': 'input_image', 'image_url': '" PNG "'}"),
    USER("{'type': 'image', 'source': {'type': 'base64', 'data': '" PNG "'}}"),
    USER("{'type': 'image', 'data': '" PNG "', 'mimeType': 'image/jpeg'}"),
    USER("{'type': 'image', 'image': ' DATA:image/JPEG;name=a.png;BASE64," PNG "\\n'}"),
    USER("{'type': 'image', 'base64': 'iVBORw0KGgoAAAANSU\\r\\nhEUgAAAAMAAAA\\nC-_8'}"),
    "{'messages': [{'role': 'user', 'content': '', 'images': ['" PNG "']}]}",
};

TEST_EACH(an_image_is_the_same_however_it_is_sent, COUNT_OF(spellings)) {
    ck_assert_msg(read_chat(spellings[_i]), "%s", trial.fault.error.text);
    assert_contains(trial_prompt(), "'content':['',0,'']");
    const RequestImages *images = &trial.request.images;
    ck_assert(images->count == 1 && images->items->width == 3 && images->items->height == 2);
    ck_assert_uint_eq(images->files->bytes.length, 26);
    ck_assert_mem_eq(images->files->bytes.data + 20, "\0\0\0\2\xFB\xFF", 6);
}

#define IMAGE "{'type': 'image', 'source': {'type': 'base64', 'data': '" PNG "'}}"

TEST(images_keep_their_places_when_results_are_sorted) {
    trial_model.takes_images = true;
    ck_assert(trial_read(
        &anthropic_dialect, anthropic_read_message,
        "{'messages': [{'role': 'assistant', 'content': [{'type': 'tool_use', 'id': 'a', 'name': "
        "'f'}, {'type': 'tool_use', 'id': 'b', 'name': 'f'}]}, {'role': 'user', 'content': ["
        "{'type': 'tool_result', 'tool_use_id': 'b', 'content': [" IMAGE "]},"
        "{'type': 'tool_result', 'tool_use_id': 'a', 'content': [{'type': 'text', 'text': "
        "'x'}," IMAGE ", {'type': 'text', 'text': 'y'}," IMAGE "]}," IMAGE "]}]}"));
    assert_contains(trial_prompt(), "'content':['x',1,'y',2,''],'tool_call_id':'a'},"
                                    "{'role':'tool','content':['',0,''],'tool_call_id':'b'},"
                                    "{'role':'user','content':['',3,'']}");
    ck_assert_str_eq(trial.request.images.files[2].place, "messages[1].content[1].content[3]");
}

#define SOURCE(text) USER("{'type': 'image_url', 'image_url': {'url': '" text "'}}")

static const char *const refusals[][2] = {
    {SOURCE("https://example.com/a.png"), "fetches no URL and reads no file; send the file's"},
    {SOURCE("file:///tmp/a"), "fetches no URL"},
    {SOURCE("a.png"), "fetches no URL"},
    {SOURCE("/tmp/picture"), "send the file's bytes"},
    {USER("{'type': 'input_image', 'file_id': 'file-1'}"), "send the file's bytes"},
    {SOURCE("data:image/svg+xml,<svg/>"), "not in base64"},
    {SOURCE("data:image/png;base64,iVBO!"), "base64 is not valid"},
    {SOURCE("data:image/png;base64,"), "the file is empty"},
    {SOURCE("data:image/gif;base64,R0lGODlh"), "GIF is not supported"},
    {SOURCE("iVBORw0KGgoAAAANSUhEUgAAJxAAACcQ"), "10000 x 10000 pixels"},
    {"{'messages': [{'role': 'system', 'content': [" IMAGE "]}]}", "only a user's message"},
    {USER("{'type': 'input_audio'}"), "reads only text and images"},
};

TEST_EACH(a_refused_image_is_named, COUNT_OF(refusals)) {
    ck_assert(!read_chat(refusals[_i][0]));
    ck_assert_str_eq(trial.fault.field, "messages[0].content[0]");
    assert_contains(trial.fault.error.text, refusals[_i][1]);
}

TEST(the_number_of_images_has_a_limit) {
    AUTO(buffer_free) Buffer parts = {0};
    for (int i = 0; i < MAX_IMAGES; i++)
        buffer_add_text(&parts, IMAGE ",");
    AUTO_FREE char *most = xasprintf(USER("%s 'a'"), parts.data);
    AUTO_FREE char *more = xasprintf(USER("%s" IMAGE), parts.data);
    ck_assert(read_chat(most) && !read_chat(more));
    assert_contains(trial.fault.error.text, "content[256]' is one image too many");
}

TEST(a_model_whose_images_are_off_says_why) {
    strcpy(trial_model.no_images, "images are turned off");
    ck_assert(!trial_read(&openai_dialect, openai_read_chat, USER(IMAGE)));
    assert_contains(trial.fault.error.text, "is an image, but images are turned off");
}
