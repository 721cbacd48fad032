//! The choice of device, and plain `doctor`.

use crate::harness::{Outcome, Sandbox, free_port};

const MODES: [&str; 2] = ["cluster=null", "cluster.workers=2"];

fn train(sandbox: &Sandbox, settings: &[&str]) -> Outcome {
    sandbox.write_ratings(&[5; 4], 20);
    let job = ["model.kind=gmf", "train.epochs=1"];
    sandbox.run(&["train", "--data", "ratings.csv"], &[&job, settings].concat())
}

#[test]
fn auto_says_what_it_chose_and_why() {
    for mode in MODES {
        let without = train(&Sandbox::new(), &[mode]).succeeded().stderr;
        assert!(
            without.contains("as no GPU was found") && !without.contains("warning: a GPU"),
            "{without}"
        );
        let with = train(&Sandbox::with_gpu(), &[mode]).succeeded().stderr;
        assert!(
            with.contains("Device: cuda:0 (Stand-in") && with.contains("passed its check"),
            "{with}"
        );
    }
    let asked = train(&Sandbox::with_gpu(), &["train.device=cpu"]).succeeded().stderr;
    assert!(asked.contains("Device: cpu") && !asked.contains("warning: a GPU"), "{asked}");
}

#[test]
fn a_gpu_that_cannot_be_used_is_an_error_for_cuda_and_a_warning_for_auto() {
    for (variable, value, status, phrases) in [
        ("STAND_IN_MEMORY", "100000000", 2, ["GPU memory", "narrower model"]),
        (
            "STAND_IN_DRIVER_VERSION",
            "12040",
            2,
            ["newer than the driver", "nvidia-cuda-nvrtc-cu12"],
        ),
        ("STAND_IN_NVRTC_MAJOR", "11", 2, ["too old", "pip install"]),
        ("STAND_IN_WRONG_EXP", "1", 1, ["differ from the CPU's", "doctor --gpu"]),
    ] {
        let mut sandbox = Sandbox::with_gpu();
        sandbox.set_variable(variable, value);
        train(&sandbox, &["train.device=cuda"]).failed(status, &phrases);
        assert!(!sandbox.path("runs").exists());
        for mode in MODES {
            train(&sandbox, &["train.device=cuda", mode]).failed(status, &phrases);
            let notes = train(&sandbox, &[mode]).succeeded().stderr;
            let expected = ["warning: a GPU is present but not used", phrases[0], "Device: cpu"];
            assert!(expected.iter().all(|phrase| notes.contains(phrase)), "{notes}");
        }
    }
}

/// The model has a layer, so that it can be a pipeline too.
const TOWER: [&str; 3] = ["data.source=ratings.csv", "model.layers=[8,4]", "train.epochs=1"];

/// The driver has `fault`, a variable of the stand-in's with its value.
fn with_faulty_gpu(fault: (&'static str, &str)) -> Sandbox {
    let mut sandbox = Sandbox::with_gpu();
    sandbox.write_ratings(&[5; 4], 20);
    sandbox.set_variable(fault.0, fault.1);
    if fault.0.contains("HANG") {
        sandbox.set_variable("SPARSEMILL_GPU_CHECK_TIMEOUT", "2s");
    }
    sandbox
}

#[track_caller]
fn assert_passed_over(notes: &str, cause: &str) {
    let warning = notes.lines().find(|line| line.contains("a GPU is present but not used"));
    assert!(warning.is_some_and(|line| line.contains(cause)), "{cause} in {notes}");
    assert!(notes.contains("Device: cpu") && !notes.contains("Device: cuda"), "{notes}");
}

#[test]
fn auto_says_why_and_trains_on_the_cpu_however_the_check_fails() {
    let modes = [("local", MODES[0]), ("ps", MODES[1]), ("pipeline", "cluster.mode=pipeline")];
    for (fault, cause) in [
        (("STAND_IN_WRONG_EXP", "1"), "differ from the CPU's"),
        (("STAND_IN_SKIP", "sample_batch"), "CUDA error"),
        (("STAND_IN_CRASH_IN", "update_rows"), "crashed (signal: 6"),
        (("STAND_IN_HANG_AFTER", "1"), "did not finish in 2.0 s"),
        (("STAND_IN_HANG_IN", "cuInit"), "did not finish in 2.0 s"),
    ] {
        let sandbox = with_faulty_gpu(fault);
        let jobs = modes.map(|(run, mode)| {
            sandbox.start(&["train", "--out", run], &[&TOWER[..], &[mode]].concat())
        });
        for job in jobs {
            assert_passed_over(&job.finish().succeeded().stderr, cause);
        }
        assert_passed_over(&sandbox.run(&["eval", "local"], &[]).succeeded().stderr, cause);
        sandbox
            .run(&["train", "--out", "cpu"], &[&TOWER[..], &["train.device=cpu"]].concat())
            .succeeded();
        assert!(sandbox.weights_file("local") == sandbox.weights_file("cpu"));
    }
}

#[test]
fn the_workers_own_binary_checks_its_gpu_too() {
    let sandbox = with_faulty_gpu(("STAND_IN_CRASH_IN", "cuInit"));
    let address = format!("cluster={{workers: 1, scheduler: '127.0.0.1:{}'}}", free_port());
    let settings = [&TOWER[..], &[&address]].concat();
    let others =
        ["scheduler", "server"].map(|role| sandbox.start(&[role, "--out", "run"], &settings));
    let mut worker = sandbox.command(env!("CARGO_BIN_EXE_sparsemill-worker"));
    let worker = sandbox.start_as(&mut worker, &["--out=run"], &settings);
    assert_passed_over(&worker.finish().succeeded().stderr, "crashed");
    others.into_iter().for_each(|daemon| drop(daemon.finish().succeeded()));
}

#[test]
fn cuda_with_no_gpu_is_an_error() {
    for mode in MODES {
        train(&Sandbox::new(), &["train.device=cuda", mode])
            .failed(2, &["train.device is cuda", "driver"]);
        train(&Sandbox::with_gpu(), &["train.device=cuda:1", mode])
            .failed(2, &["last GPU here is cuda:0"]);
    }
    let mut sandbox = Sandbox::with_gpu();
    train(&sandbox, &["train.device=gpu"]).failed(2, &["train.device", "cuda:0"]);
    sandbox.set_variable("STAND_IN_DRIVER_VERSION", "11080");
    train(&sandbox, &["train.device=cuda"]).failed(2, &["too old", "525"]);
}

/// A library that is empty stands for one that is absent, whatever this machine has installed.
#[test]
fn a_library_that_lacks_a_function_is_an_error_and_no_panic() {
    let [driver, nvrtc, cublas] = sparsemill_stand_in::folders();
    for (name, others, symbol) in [
        ("cuda", vec![], "cuGetErrorString"),
        ("nvrtc", vec![&driver], "nvrtcVersion"),
        ("cublas", vec![&driver, &nvrtc], "cublasGetProperty"),
    ] {
        let mut sandbox = Sandbox::with_gpu();
        let file = sandbox.path(&format!("lib{name}.so"));
        let mut compiler = sandbox.command("c++");
        sandbox
            .spawn(compiler.args(["-shared", "-xc++", "/dev/null", "-o"]).arg(file))
            .finish()
            .succeeded();
        let folder = sandbox.path("");
        let path =
            std::env::join_paths([&folder].into_iter().chain(others).chain([&cublas])).unwrap();
        sandbox.set_variable("LD_LIBRARY_PATH", path);
        let wide = ["train.device=cuda", "model.kind=mlp", "model.layers=[16,2500]"];
        train(&sandbox, &wide).failed(2, &[symbol, "install"]);
    }
}

#[test]
fn doctor_reports_each_part_or_how_to_get_it() {
    let report = Sandbox::new().run(&["doctor"], &[]).succeeded().stdout;
    for part in ["SIMD", "Driver", "NVRTC", "cuBLAS", "NCCL", "MPI"] {
        let line = report.lines().find(|line| line.starts_with(part)).unwrap();
        assert!(
            line.contains(" ok ") || (line.contains(" missing ") && line.contains("install")),
            "{line}"
        );
    }
    Sandbox::new().run(&["doctor", "--gpu"], &[]).failed(2, &["driver"]);
}
