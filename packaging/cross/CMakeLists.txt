# A project of its own, which builds Hearth's libraries for another system. SOURCES is install_sources.sh's folder.
# Their own builds would spend minutes on probes of a compiler whose answers are known, and on parts that Hearth never calls.
cmake_minimum_required(VERSION 3.22)
project(hearth_libraries LANGUAGES C)

add_compile_options(-O2 -w -ffunction-sections -fdata-sections)
set(generated ${PROJECT_BINARY_DIR}/generated)

# library(NAME FOLDER FILES ... [HEADERS ...] [INCLUDE ...] [DEFINE ...]). Paths are patterns below SOURCES/FOLDER.
function(library name folder)
    cmake_parse_arguments(PARSE_ARGV 2 the "" "" "FILES;HEADERS;INCLUDE;DEFINE")
    foreach(list FILES HEADERS INCLUDE)
        list(TRANSFORM the_${list} PREPEND ${SOURCES}/${folder}/)
    endforeach()
    file(GLOB files ${the_FILES})
    add_library(${name} STATIC ${files})
    target_include_directories(${name} PRIVATE ${generated}/${name} ${the_INCLUDE})
    target_compile_definitions(${name} PRIVATE ${the_DEFINE})
    install(TARGETS ${name} DESTINATION lib)
    install(FILES ${the_HEADERS} DESTINATION include)
endfunction()

library(utf8proc utf8proc FILES utf8proc.c HEADERS utf8proc.h)
library(xxhash xxhash FILES xxhash.c HEADERS xxhash.h)
library(z zlib FILES adler32.c crc32.c inffast.c inflate.c inftrees.c zutil.c HEADERS zlib.h zconf.h
    DEFINE fdopen=fdopen) # or it takes macOS for the classic Mac OS, which had none
library(zstd libzstd/lib FILES common/*.c decompress/*.c HEADERS zstd.h zstd_errors.h)

file(CONFIGURE OUTPUT ${generated}/md/config.h CONTENT "")
library(md libmd FILES src/sha1.c HEADERS include/sha1.h INCLUDE include)

library(sqlite3 sqlite3/amalgamation FILES sqlite3.c HEADERS sqlite3.h
    DEFINE SQLITE_ENABLE_LOCKING_STYLE=0 SQLITE_OMIT_LOAD_EXTENSION SQLITE_OMIT_JSON SQLITE_WITHOUT_ZONEMALLOC HAVE_USLEEP)
target_compile_options(sqlite3 PRIVATE -O1) # the index waits for the disk, and this halves the build's longest step

configure_file(${SOURCES}/pcre2/src/config.h.generic ${generated}/pcre2-8/config.h COPYONLY)
configure_file(${SOURCES}/pcre2/src/pcre2.h.generic ${generated}/pcre2-8/pcre2.h COPYONLY)
configure_file(${SOURCES}/pcre2/src/pcre2_chartables.c.dist ${generated}/pcre2-8/pcre2_chartables.c COPYONLY)
set(parts auto_possess compile config context error extuni find_bracket jit_compile maketables match match_data newline
    ord2utf pattern_info script_run string_utils study substring tables ucd valid_utf xclass)
list(TRANSFORM parts REPLACE "(.+)" "pcre2_\\1.c")
library(pcre2-8 pcre2/src FILES ${parts} INCLUDE .
    DEFINE HAVE_CONFIG_H HAVE_MEMMOVE PCRE2_CODE_UNIT_WIDTH=8 SUPPORT_PCRE2_8 SUPPORT_UNICODE SUPPORT_JIT)
target_sources(pcre2-8 PRIVATE ${generated}/pcre2-8/pcre2_chartables.c)
install(FILES ${generated}/pcre2-8/pcre2.h DESTINATION include)

configure_file(${SOURCES}/libsodium/builds/msvc/version.h ${generated}/sodium/version.h COPYONLY)
library(sodium libsodium/src/libsodium HEADERS include/sodium.h INCLUDE include/sodium
    FILES sodium/*.c randombytes/*.c randombytes/sysrandom/*.c crypto_generichash/blake2b/ref/*.c crypto_hash/sha256/cp/*.c
        crypto_verify/sodium/*.c
        # sodium_init chooses an implementation for each of these.
        crypto_pwhash/argon2/*.c crypto_onetimeauth/poly1305/*.c crypto_onetimeauth/poly1305/donna/*.c
        crypto_scalarmult/curve25519/*.c crypto_scalarmult/curve25519/ref10/*.c crypto_core/ed25519/ref10/*.c
        crypto_core/salsa/ref/*.c crypto_stream/chacha20/*.c crypto_stream/chacha20/ref/*.c crypto_stream/salsa20/*.c
        crypto_stream/salsa20/ref/*.c
    DEFINE CONFIGURED _GNU_SOURCE NATIVE_LITTLE_ENDIAN HAVE_TI_MODE HAVE_PTHREAD HAVE_SYS_MMAN_H HAVE_MMAP HAVE_MPROTECT
        HAVE_POSIX_MEMALIGN HAVE_SYS_RANDOM_H HAVE_INLINE_ASM $<$<PLATFORM_ID:Linux>:HAVE_GETRANDOM>)
install(DIRECTORY ${SOURCES}/libsodium/src/libsodium/include/sodium DESTINATION include)
install(FILES ${generated}/sodium/version.h DESTINATION include/sodium)

set(parts async core dl fs getaddrinfo getnameinfo loop-watcher loop pipe poll process proctitle random-devurandom signal
    stream tcp thread tty udp)
if(APPLE)
    list(APPEND parts darwin* fsevents kqueue random-getentropy)
    set(defines _DARWIN_UNLIMITED_SELECT=1 _DARWIN_USE_64_BIT_INODE=1)
else()
    list(APPEND parts epoll linux-* procfs-exepath random-getrandom random-sysctl-linux)
    set(defines _GNU_SOURCE _POSIX_C_SOURCE=200112)
endif()
list(TRANSFORM parts REPLACE "(.+)" "src/unix/\\1.c")
library(uv libuv1 FILES src/*.c ${parts} HEADERS include/uv.h INCLUDE include src DEFINE _FILE_OFFSET_BITS=64 ${defines})
target_compile_options(uv PRIVATE -fno-strict-aliasing)
install(DIRECTORY ${SOURCES}/libuv1/include/uv DESTINATION include)

library(gif giflib FILES dgif_lib.c gifalloc.c openbsd-reallocarray.c HEADERS gif_lib.h)
library(deflate libdeflate HEADERS libdeflate.h INCLUDE .
    FILES lib/adler32.c lib/crc32.c lib/deflate_decompress.c lib/utils.c lib/zlib_decompress.c lib/arm/*.c)

# Only PNGs that are no screenshots go through libpng, so it does without its kernels. It takes any Mac for one with fp.h.
file(READ ${SOURCES}/libpng1.6/scripts/pnglibconf.h.prebuilt options)
string(REGEX REPLACE "#define PNG_((SIMPLIFIED_)?WRITE|SAVE_INT_32)_[A-Z_a-z0-9]*SUPPORTED\n" "" options "${options}")
file(CONFIGURE OUTPUT ${generated}/png/pnglibconf.h CONTENT "${options}" @ONLY)
library(png libpng1.6 HEADERS png.h pngconf.h INCLUDE ../zlib DEFINE PNG_ARM_NEON_OPT=0 __cmath__
    FILES png.c pngerror.c pngget.c pngmem.c pngread.c pngrio.c pngrtran.c pngrutil.c pngset.c pngtrans.c)
target_compile_options(png PRIVATE -include math.h)
install(FILES ${generated}/png/pnglibconf.h DESTINATION include)

library(webp libwebp INCLUDE . FILES src/dec/*.c src/utils/*.c src/dsp/alpha_processing.c src/dsp/cpu.c src/dsp/dec.c
    src/dsp/dec_clip_tables.c src/dsp/filters.c src/dsp/lossless.c src/dsp/rescaler.c src/dsp/upsampling.c src/dsp/yuv.c
    src/dsp/*_neon.c DEFINE WEBP_USE_THREAD)
library(webpdemux libwebp INCLUDE . FILES src/demux/demux.c)
install(DIRECTORY ${SOURCES}/libwebp/src/webp DESTINATION include FILES_MATCHING PATTERN *.h)

# The function keeps the names that libjpeg-turbo's templates read to itself.
function(configure_jpeg)
    set(JPEG_LIB_VERSION 62)
    set(VERSION 2.1.5)
    set(LIBJPEG_TURBO_VERSION_NUMBER 2001005)
    set(BITS_IN_JSAMPLE 8)
    set(INLINE inline)
    set(THREAD_LOCAL __thread)
    set(SIZE_T 8)
    foreach(feature MEM_SRCDST_SUPPORTED WITH_SIMD HAVE_BUILTIN_CTZL HAVE_VLD1_S16_X3 HAVE_VLD1_U16_X2 HAVE_VLD1Q_U8_X4)
        set(${feature} ON)
    endforeach()
    foreach(header jconfig.h jconfigint.h jversion.h simd/arm/neon-compat.h)
        get_filename_component(name ${header} NAME)
        configure_file(${SOURCES}/libjpeg-turbo/${header}.in ${generated}/jpeg/${name})
    endforeach()
endfunction()
configure_jpeg()
set(parts comapi dapimin dapistd datasrc dcoefct dcolor ddctmgr dhuff dinput dmainct dmarker dmaster dmerge dphuff dpostct
    dsample error idctflt idctfst idctint idctred memmgr memnobs quant1 quant2 utils)
list(TRANSFORM parts REPLACE "(.+)" "j\\1.c")
set(kernels ccolor cgray cphuff csample dcolor dmerge dsample fdctfst fdctint idctfst idctint idctred quanti)
list(TRANSFORM kernels REPLACE "(.+)" "simd/arm/j\\1-neon.c")
library(jpeg libjpeg-turbo FILES ${parts} ${kernels} simd/arm/aarch64/jsimd.c simd/arm/aarch64/jchuff-neon.c
    HEADERS jpeglib.h jmorecfg.h DEFINE NEON_INTRINSICS)
install(FILES ${generated}/jpeg/jconfig.h DESTINATION include)

# libcurl and Vulkan are loaded from the user's system. Their headers are the same for every 64-bit Unix.
file(GLOB curl /usr/include/*-linux-gnu/curl)
list(GET curl 0 curl)
file(GLOB vulkan /usr/include/vulkan /usr/include/vk_video)
install(DIRECTORY ${curl} ${vulkan} DESTINATION include)
