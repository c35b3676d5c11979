// Reads the images and files of a request. Only inline data is read: the server fetches no URL, and opens no path.
#pragma once

#include "server/api/common/api.h"

// Whether a string of the body begins as a file does, in base64 or as a data URL.
bool attachment_begins(Str start);

// These give the text that stands for the attachment in its message, in the call's arena: a picture's mark, a PDF's
// pages, or a note if the model cannot read it. `type` names it in a warning.

// A part or block of any API that is neither text nor reasoning.
Str attachment_read_part(ApiCall *call, const Json *part, Str type, Role role);

// A string that is an image in base64, or its data URL.
Str attachment_read_image(ApiCall *call, const Json *data, Str type, Role role);
