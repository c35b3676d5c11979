// PDFs are read by Poppler's programs, if those are installed. So a file that crashes or hangs them ends only a child
// process, and their licence stays apart from Hearth's.
#pragma once

#include "base/buffer.h"
#include "image/raster.h"

enum {
    PDF_DRAWN_PAGES_MAX = 20,
    PDF_PAGE_SIDE = 1280, // the longer one, in pixels: print of 8 points is still legible
};

typedef struct {
    int width, height; // in pixels
} PdfPage;

typedef struct {
    int page_count; // of those that can be drawn
    PdfPage pages[PDF_DRAWN_PAGES_MAX];
} PdfFacts;

bool pdf_is_one(Str file); // by its first bytes

// Appends the text as valid UTF-8, with a form feed after each page. STATUS_NOT_FOUND means that Poppler is missing.
bool pdf_read(Str file, PdfFacts *facts, Buffer *text, Error *error);

// Pages count from 1. The raster is to be freed after a failure too. STATUS_IO means that Poppler could not draw it.
bool pdf_draw(Str file, int number, PdfPage page, Raster *raster, Error *error);
size_t pdf_drawing_bytes(PdfPage page); // the most that this holds at once, in this process
