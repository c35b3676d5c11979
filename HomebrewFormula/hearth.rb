# This repository is its own tap, so the formula builds the clone that it lies in:
#   brew tap hearth/local "$PWD" && brew install --HEAD hearth/local/hearth
class Hearth < Formula
  desc "Local LLM server for coding agents"
  license "MIT"
  head "file://#{File.expand_path("..", __dir__)}", using: :git, branch: "main"

  depends_on "cmake" => :build
  depends_on "ninja" => :build
  depends_on arch: :arm64
  depends_on "giflib"
  depends_on "jpeg-turbo"
  depends_on "libdeflate"
  depends_on "libmd"
  depends_on "libpng"
  depends_on "libsodium"
  depends_on "libuv"
  depends_on "llhttp"
  depends_on macos: :sequoia
  depends_on "pcre2"
  depends_on "sqlite"
  depends_on "utf8proc"
  depends_on "webp"
  depends_on "xxhash"
  depends_on "yyjson"
  depends_on "zstd"

  def install
    system "cmake", "-G", "Ninja", "-S", ".", "-B", "build", "-DHEARTH_TESTS=OFF", "-DHEARTH_CUDA=OFF",
           "-DHEARTH_YYJSON_INSTALL=OFF", *std_cmake_args
    system "cmake", "--build", "build"
    system "cmake", "--install", "build"
    pkgshare.install "tests/models/kindling/kindling-Q4_K_M.gguf"
  end

  def caveats
    "The service serves the models of ~/.config/hearth/settings.ini."
  end

  service do
    run [opt_bin/"hearth", "serve"]
    environment_variables PATH: std_service_path_env # where Poppler's programs are, if they are installed
    keep_alive crashed: true
    process_type :interactive # launchd would otherwise throttle its processor and disk
    log_path var/"log/hearth.log"
    error_log_path var/"log/hearth.log"
  end

  test do
    system bin/"hearth", "doctor", pkgshare/"kindling-Q4_K_M.gguf", "--device", "cpu", "--cache-dir", testpath
  end
end
