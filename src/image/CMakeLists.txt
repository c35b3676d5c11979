hearth_find_dependency(png png.h libpng-dev png16 png)
hearth_find_dependency(deflate libdeflate.h libdeflate-dev deflate)
# Debian and Ubuntu name libjpeg-turbo's package differently, and libjpeg-dev only depends on it.
set(jpeg_package libjpeg62-turbo-dev)
if(EXISTS /usr/share/doc/libjpeg-turbo8-dev)
    set(jpeg_package libjpeg-turbo8-dev)
endif()
hearth_find_dependency(jpeg jpeglib.h ${jpeg_package} jpeg)
hearth_find_dependency(webp webp/decode.h libwebp-dev webp)
hearth_find_dependency(webpdemux webp/demux.h libwebp-dev webpdemux)
hearth_find_dependency(gif gif_lib.h libgif-dev gif)
hearth_library(image hearth_base dependency::png dependency::deflate dependency::jpeg dependency::webpdemux
    dependency::webp dependency::gif dependency::zlib)

# Every pixel passes through these loops, which the compiler is to vectorize.
set_source_files_properties(png_screenshot.c raster.c resize.c PROPERTIES COMPILE_OPTIONS -O3)
