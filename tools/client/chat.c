/* `coppice chat`: a conversation in the terminal, or one answer to what is piped in. */
#include <ctype.h>
#include <math.h>
#include <openssl/evp.h>
#include <unistd.h>
#include <wordexp.h>

#include "../cli/command.h"
#include "../cli/line_editor.h"
#include "../cli/terminal.h"
#include "base/file.h"
#include "client.h"
#include "image/image.h"

typedef struct {
    Client client;
    json_object *messages;
    json_object *images; /* parts for the next message */
    const char *system;
    int max_tokens;     /* 0 leaves it to the server */
    double temperature; /* NaN likewise */
    volatile sig_atomic_t *interrupted;
} ChatSession;

/* Reasoning goes to standard error, so that a pipe carries the answer alone. */
typedef struct {
    FILE *out; /* of the part on show; NULL before the first */
    TextKind part;
    bool mid_line;
} Display;

static void end_part(Display *display) {
    if (display->mid_line) {
        fputc('\n', display->out);
        fflush(display->out);
    }
    display->mid_line = false;
}

static void write_styled(FILE *out, const char *style, const char *text, size_t length) {
    bool styled = style && terminal_is_smart(out) && !getenv("NO_COLOR");
    if (styled)
        fprintf(out, "\x1b[%sm", style);
    terminal_write(out, text, length);
    if (styled)
        fputs("\x1b[0m", out);
    fflush(out);
}

static void show(void *context, TextKind part, const char *text, size_t length) {
    static const struct {
        const char *label, *style;
    } looks[] = {
        [PART_REASONING] = {"[reasoning] ", "2"},
        [PART_CONTENT] = {"", NULL},
        [PART_CALL_NAME] = {"[tool call, not run] ", "36"},
        [PART_CALL_ARGUMENTS] = {" ", "36"},
    };
    Display *display = context;
    if (!display->out || part != display->part) {
        if (part != PART_CALL_ARGUMENTS)
            end_part(display);
        display->out = part == PART_REASONING ? stderr : stdout;
        display->part = part;
        write_styled(display->out, looks[part].style, looks[part].label, strlen(looks[part].label));
    }
    write_styled(display->out, looks[part].style, text, length);
    display->mid_line = text[length - 1] != '\n';
}

static void start_over(ChatSession *chat) {
    json_object_put(chat->messages);
    chat->messages = json_object_new_array();
    if (chat->system)
        json_object_array_add(chat->messages,
                              client_message("system", chat->system, strlen(chat->system)));
}

/* Images */

static bool attach(ChatSession *chat, const char *path, Error *error) {
    static const char *const types[] = {
        [IMAGE_JPEG] = "jpeg", [IMAGE_PNG] = "png", [IMAGE_WEBP] = "webp"};
    AUTO(buffer_free) Buffer file = {0};
    ImageHeader header;
    if (!file_read_start(path, MAX_IMAGE_BYTES + 1, &file, error))
        return false;
    if (!image_read_header(file.data, file.length, &header, error))
        return error_wrap(error, "%s", path);
    AUTO(buffer_free) Buffer url = {0};
    buffer_printf(&url, "data:image/%s;base64,", types[header.format]);
    EVP_EncodeBlock((uint8_t *)buffer_extend(&url, 4 * CEIL_DIV(file.length, 3)),
                    (const uint8_t *)file.data, (int)file.length);
    json_object *part = json_object_new_object();
    json_put_text(part, "type", "image_url");
    json_put_text(json_put_object(part, "image_url"), "url", url.data);
    json_object_array_add(chat->images, part);
    return true;
}

/* A file's name as it is, or else as for a shell, which is how a terminal types a dropped file. */
static bool attach_typed(ChatSession *chat, const char *typed, Error *error) {
    wordexp_t words;
    typed += strspn(typed, " ");
    if (!*typed)
        return error_set(error, "/image needs the name of a file");
    if (file_exists(typed) || wordexp(typed, &words, WRDE_NOCMD) != 0)
        return attach(chat, typed, error);
    bool ok = true;
    for (size_t i = 0; ok && i < words.we_wordc; i++)
        ok = attach(chat, words.we_wordv[i], error);
    wordfree(&words);
    return ok;
}

static void drop_images(ChatSession *chat) {
    json_object_put(chat->images);
    chat->images = json_object_new_array();
}

static json_object *user_message(ChatSession *chat, const Buffer *text) {
    json_object *message = client_message("user", text->data, text->length);
    if (json_count(chat->images)) {
        json_object *part = json_object_new_object();
        json_put_text(part, "type", "text");
        json_object_object_add(part, "text", json_object_get(json_member(message, "content")));
        json_object_array_add(chat->images, part);
        json_object_object_add(message, "content", json_object_get(chat->images));
        drop_images(chat);
    }
    return message;
}

/* Turns */

/* The API wants a result for every call. */
static void remember(ChatSession *chat, const Reply *reply) {
    static const char refusal[] = "This client does not run tools.";
    json_object_array_add(chat->messages, reply_message(reply));
    for (int i = 0; i < reply->call_count; i++) {
        json_object *result = client_message("tool", refusal, strlen(refusal));
        json_put_text(result, "tool_call_id", buffer_text(&reply->calls[i].id));
        json_object_array_add(chat->messages, result);
    }
}

/* A message that gets no whole reply is left out of the conversation. */
static bool ask(ChatSession *chat, const Buffer *text, Error *error) {
    json_object_array_add(chat->messages, user_message(chat, text));
    AUTO_PUT json_object *request = client_new_request(&chat->client, chat->messages);
    if (chat->max_tokens)
        json_put_number(request, "max_completion_tokens", chat->max_tokens);
    if (!isnan(chat->temperature))
        json_object_object_add(request, "temperature", json_object_new_double(chat->temperature));

    Display display = {0};
    AUTO(reply_free) Reply reply = {.listener = show, .context = &display};
    Latency latency;
    bool ok = client_chat(&chat->client, request, NULL, &reply, &latency, error);
    end_part(&display);
    if (ok && strcmp(buffer_text(&reply.finish_reason), "length") == 0)
        terminal_complain("the reply was cut off at the token limit");
    if (ok)
        remember(chat, &reply);
    else
        json_object_array_del_idx(chat->messages, json_count(chat->messages) - 1, 1);
    return ok;
}

static void trim_message(Buffer *text) {
    buffer_drop_front(text, file_mark_bytes(buffer_text(text), text->length));
    while (text->length > 0 && isspace((unsigned char)text->data[text->length - 1]))
        buffer_truncate(text, text->length - 1);
}

static void converse(ChatSession *chat) {
    fputs("Talking to ", stderr);
    terminal_write(stderr, chat->client.model, strlen(chat->client.model));
    fputs(". /image FILE attaches a picture, /clear starts over, Ctrl-C stops a reply, Ctrl-D "
          "leaves.\n",
          stderr);
    AUTO(buffer_free) Buffer text = {0};
    LineEditor *editor = line_editor_new(chat->interrupted);
    for (;;) {
        *chat->interrupted = 0;
        fputc('\n', stderr);
        if (!line_editor_read(editor, &text)) {
            fputc('\n', stderr);
            break;
        }
        trim_message(&text);
        if (text.length == 0)
            continue;
        if (strcmp(text.data, "/exit") == 0)
            break;
        Error error;
        bool ok = true;
        size_t word = strcspn(text.data, " ");
        if (strcmp(text.data, "/clear") == 0) {
            start_over(chat);
            drop_images(chat);
        } else if (word == strlen("/image") && strncmp(text.data, "/image", word) == 0) {
            ok = attach_typed(chat, text.data + word, &error);
            fprintf(stderr, "Images for your next message: %zu\n", json_count(chat->images));
        } else {
            ok = ask(chat, &text, &error);
        }
        if (!ok)
            terminal_complain("%s", error.text);
    }
    line_editor_free(editor);
}

static bool answer_input(ChatSession *chat, Error *error) {
    AUTO(buffer_free) Buffer text = {0};
    char block[4096];
    ssize_t bytes;
    while ((bytes = read(STDIN_FILENO, block, sizeof block)) > 0)
        buffer_add(&text, block, (size_t)bytes);
    trim_message(&text);
    return bytes == 0 && text.length > 0 ? ask(chat, &text, error)
                                         : error_set(error, "standard input holds no message");
}

Status chat_command(int count, char **arguments, Error *error) {
    ChatSession chat = {.temperature = NAN};
    ClientConfig config = {0};
    Repeats images = {0};
    const Flag flags[] = {
        CLIENT_FLAGS(config),
        {"--system", "TEXT", "the system prompt", .text = &chat.system},
        {"--image", "FILE", "a picture for the first message; may be repeated", .repeats = &images},
        {"--max-tokens", "N", "most tokens in a reply", .count = &chat.max_tokens},
        {"--temperature", "T", "0 is greedy (default: the model's)", .number = &chat.temperature},
        {0},
    };
    Syntax syntax = {"coppice chat [options]\n\nPiped input is sent as one message. Tool calls are "
                     "shown, and never run.",
                     .flags = flags};
    if (!command_parse(&syntax, count, arguments, error))
        return STATUS_USAGE;

    config.cancel = chat.interrupted = terminal_catch_interrupt();
    start_over(&chat);
    drop_images(&chat);
    bool ok = true;
    for (int i = 0; ok && i < images.count; i++)
        ok = attach(&chat, images.texts[i], error);
    ok = ok && client_open(&chat.client, &config, error);
    if (ok && isatty(STDIN_FILENO))
        converse(&chat);
    else if (ok)
        ok = answer_input(&chat, error);
    client_close(&chat.client);
    json_object_put(chat.messages);
    json_object_put(chat.images);
    return ok ? STATUS_OK : *chat.interrupted ? STATUS_INTERRUPTED : STATUS_FAILED;
}
