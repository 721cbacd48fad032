//! A program of its own, since the stand-in driver hangs for the whole process.

use std::time::Duration;

use sparsemill_cuda::{DeviceRows, Driver, Gpu};

#[test]
#[allow(unsafe_code)]
fn a_gpu_that_hangs_is_named_and_not_waited_for_again() {
    // SAFETY: this is the only test here, so no other thread reads the environment.
    unsafe { std::env::set_var("STAND_IN_HANG_AFTER", "1") };
    sparsemill_stand_in::preload();
    let gpu = Gpu::open(&Driver::start().unwrap(), 0, None, Duration::from_millis(200)).unwrap();
    let rows = DeviceRows::zeros(&gpu, 4, 4, 4).unwrap();
    let read = || rows.read(&[0], 0..4, &mut Vec::new());
    let failure = read().and_then(|()| read()).unwrap_err();
    assert!(
        failure.message.contains("cuda:0") && failure.message.contains("has not finished"),
        "{failure}"
    );
    assert_eq!(read(), Err(failure));
}
