fn main() -> std::process::ExitCode {
    belay::monitor::main()
}
