#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    _ = belay_fuzz::checks::nri_frames(input);
});
