fn main() -> std::process::ExitCode {
    belay::daemon_main()
}
