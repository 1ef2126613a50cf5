fn main() -> std::process::ExitCode {
    belay::monitor_main()
}
