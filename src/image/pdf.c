#include "image/pdf.h"

#include "base/allowance.h"
#include "base/os/child.h"
#include "base/utf8.h"
#include "image/resize.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define FROM_INPUT "fd://0"

enum { WAIT_MICROSECONDS = 5000 };

typedef struct {
    int seconds;
    int at_once; // it waits while this many tools run
} ToolUse;

// Every other image waits while a page is drawn. So that gets little time, and a turn that no reading can take.
static const ToolUse for_reading = {.seconds = 30, .at_once = 2}, for_drawing = {.seconds = 5, .at_once = 3};

// No plan covers the tools' memory, so only a few run at once. A request that waits must let others work, and may be
// cancelled, which rules out a semaphore.
static bool run_tool(const char *const *arguments, ToolUse use, Str file, Buffer *output, Error *error) {
    const ToolLimits limits = {.seconds = use.seconds, .output_bytes = 8 * MIB, .memory_bytes = GIB};
    static atomic_int running;
    while (running++ >= use.at_once) {
        running--;
        if (!allowance_goes_on(error)) return false;
        usleep(WAIT_MICROSECONDS);
    }
    bool ok = child_run_tool(arguments, file, limits, output, error);
    running--;
    return ok;
}

typedef struct {
    char digits[16];
} Number;

static Number spelled(int value) {
    Number number;
    snprintf(number.digits, sizeof number.digits, "%d", value);
    return number;
}

bool pdf_is_one(Str file) {
    return str_starts_with(file, STR("%PDF-"));
}

// What follows the last line that begins with the label. The file's own title and author come earlier, and could have
// it.
static const char *value_of(Str report, int number, const char *name) {
    char label[32];
    snprintf(label, sizeof label, "\nPage %4d %s:", number, name);
    const char *value = NULL;
    for (size_t at; (at = str_find(report, str_from(label))) != STR_NOT_FOUND; value = report.data)
        report = str_slice(report, at + strlen(label), report.size);
    return value;
}

// pdfinfo writes "Page    1 size: 612 x 792 pts" and "Page    1 rot:  90".
static bool read_page(Str report, int number, PdfPage *page) {
    const char *size = value_of(report, number, "size"), *rotation = value_of(report, number, "rot");
    if (!size || !rotation) return false;
    char *end;
    double width = strtod(size, &end), height = strncmp(end, " x ", 3) == 0 ? strtod(end + 3, NULL) : 0;
    if (!(width > 0 && height > 0 && isfinite(width) && isfinite(height))) return false;
    double longer = fmax(width, height), least = PDF_PAGE_SIDE / 100.0; // no tower refuses such a shape
    int across = (int)fmax(round(width / longer * PDF_PAGE_SIDE), least);
    int down = (int)fmax(round(height / longer * PDF_PAGE_SIDE), least);
    *page = strtol(rotation, NULL, 10) % 180 ? (PdfPage){down, across} : (PdfPage){across, down};
    return true;
}

static bool explain(Error *error) {
    if (error->status == STATUS_NOT_FOUND)
        return FAIL(error, STATUS_NOT_FOUND,
                    "Poppler is not installed (its package is poppler-utils, or Homebrew's poppler)");
    if (error->status == STATUS_INVALID) return FAIL(error, STATUS_INVALID, "it is damaged, or needs a password");
    return false;
}

bool pdf_read(Str file, PdfFacts *facts, Buffer *text, Error *error) {
    Number last = spelled(PDF_DRAWN_PAGES_MAX);
    const char *const describing[] = {"pdfinfo", "-f", "1", "-l", last.digits, FROM_INPUT, NULL};
    const char *const extracting[] = {"pdftotext", "-layout", "-enc", "UTF-8", FROM_INPUT, "-", NULL};
    Buffer output = {0};
    bool ok = run_tool(describing, for_reading, file, &output, error);
    *facts = (PdfFacts){0};
    while (ok && facts->page_count < PDF_DRAWN_PAGES_MAX &&
           read_page(buffer_str(&output), facts->page_count + 1, &facts->pages[facts->page_count]))
        facts->page_count++;
    buffer_truncate(&output, 0);
    ok = ok && run_tool(extracting, for_reading, file, &output, error);
    if (ok) utf8_append_mended(text, buffer_str(&output));
    buffer_free(&output);
    return ok ? !text->failed || FAIL_NO_MEMORY(error) : explain(error);
}

// A PPM file is a line or three with its size, and then its pixels.
static bool read_ppm(Str file, Raster *raster, Error *error) {
    char *end = NULL;
    long width = str_starts_with(file, STR("P6")) ? strtol(file.data + 2, &end, 10) : 0;
    long height = end ? strtol(end, NULL, 10) : 0;
    if (MIN(width, height) < 1 || MAX(width, height) > PDF_PAGE_SIDE + 1 || (size_t)(width * height * RGB) > file.size)
        return FAIL(error, STATUS_INVALID, "pdftoppm gave no image");
    size_t size = (size_t)(width * height * RGB);
    if (!raster_create(raster, (int)width, (int)height, error)) return false;
    memcpy(raster->pixels, file.data + file.size - size, size);
    return true;
}

// Poppler rounds the shorter side in its own way, so the page is then brought to the size that was announced.
bool pdf_draw(Str file, int number, PdfPage page, Raster *raster, Error *error) {
    Number which = spelled(number), side = spelled(PDF_PAGE_SIDE);
    const char *const drawing[] = {"pdftoppm", "-f",        which.digits, "-l",       which.digits,
                                   "-cropbox", "-scale-to", side.digits,  FROM_INPUT, NULL};
    Buffer output = {0};
    *raster = (Raster){0};
    bool ok = run_tool(drawing, for_drawing, file, &output, error) && read_ppm(buffer_str(&output), raster, error);
    buffer_free(&output);
    if (ok) return raster_resize(raster, page.width, page.height, RESIZE_BICUBIC, error);
    error_prefix(error, "page %d of a PDF cannot be drawn", number);
    if (error->status != STATUS_BUSY && error->status != STATUS_NO_MEMORY) error->status = STATUS_IO;
    return false;
}

size_t pdf_drawing_bytes(PdfPage page) {
    return 3 * raster_bytes(page.width + 1, page.height + 1);
}
