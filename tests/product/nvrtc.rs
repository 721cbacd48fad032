//! The kernels under NVIDIA's real compiler, which needs no GPU.

use std::collections::BTreeSet;
use std::path::PathBuf;

use rustix::process::Signal;
use sparsemill_core::settings::RawSettings;
use sparsemill_cuda::{Card, Compiler, Search, tables_source};
use sparsemill_ncf::gpu::{KernelConfig, Tower};
use sparsemill_ncf::settings::{NcfSettings, SCHEMA};

use crate::harness::{PROGRAM, Sandbox, is_alive, project_file, signal, wait_for};

const STRICT: [&str; 4] = [
    "--ptxas-options=--verbose",
    "--ptxas-options=--warn-on-spills",
    "--ptxas-options=--warn-on-local-memory-usage",
    "--ptxas-options=--warning-as-error",
];
const MODELS: [&[&str]; 9] = [
    &[],
    &["model.kind=gmf"],
    &["model.kind=mlp"],
    &["model.kind=mf", "model.factors=192", "data.negatives=8"],
    &["model.kind=mf", "model.factors=4097", "model.bias=false"],
    &["model.factors=16", "model.layers=[128,64,32,16]"],
    &["model.factors=64", "model.layers=[256,256,128,64]"],
    &["model.factors=3", "model.layers=[22,9,5]", "data.negatives=0"],
    &["model.layers=[16]", "data.negatives=1000"],
];

/// The Python environment that has the pinned wheel.
fn prefix() -> PathBuf {
    PathBuf::from(std::env::var_os("SPARSEMILL_TEST_PYTHON").unwrap())
        .ancestors()
        .nth(2)
        .unwrap()
        .into()
}

fn jobs() -> Vec<RawSettings> {
    let paths =
        std::fs::read_dir(project_file("configs")).unwrap().map(|entry| entry.unwrap().path());
    let others = ["gowalla", "criteo", "follow", "frappe", "cora", "pubmed", "products", "sasrec"]
        .map(|it| format!("{it}.yaml"));
    let examples = paths
        .filter(|path| !others.iter().any(|name| path.to_string_lossy().ends_with(name)))
        .map(|path| {
            let mut raw = RawSettings::new(&[SCHEMA]);
            raw.read_file(&path).unwrap();
            raw
        });
    let models = MODELS.into_iter().map(|changes| {
        let mut raw = RawSettings::new(&[SCHEMA]);
        changes.iter().for_each(|change| raw.set(change).unwrap());
        raw
    });
    examples.chain(models).collect()
}

fn assert_no_kernel_spills(architecture: usize, multiprocessors: usize, shared_bytes: usize) {
    let compiler = Compiler::new(&Search::in_prefixes([prefix()], None), None).unwrap();
    let card = Card { multiprocessors, shared_bytes, ..Card::default() };
    let (mut sources, mut towers) = (BTreeSet::from([tables_source()]), BTreeSet::new());
    for settings in jobs().iter().map(|raw| raw.resolve().unwrap()) {
        let group_len = settings.group_len();
        for samples in [1 << 10, 10_000, 1 << 20] {
            let config = KernelConfig::new(
                &NcfSettings::of(&settings).unwrap().shape,
                group_len,
                samples / group_len,
                &card,
            );
            towers.insert(if let Tower::Fused { tile } = config.tower { tile } else { 0 });
            sources.insert(config.source());
        }
    }
    assert!(towers.is_superset(&[0, 32, 64].into()), "{towers:?}");
    for source in &sources {
        let (cubin, log) = compiler.compile(source, architecture, &STRICT).unwrap();
        // Each kernel is declared, and then defined.
        let kernels = source.matches("__global__").count() / 2;
        assert!(cubin.starts_with(b"\x7fELF") && kernels > 0);
        assert_eq!(log.matches("Compiling entry function").count(), kernels, "{log}");
        assert!(log.matches(" 0 bytes spill stores").count() >= kernels, "{log}");
    }
}

#[test]
#[cfg_attr(not(python), ignore = "needs SPARSEMILL_TEST_PYTHON")]
fn every_kernel_compiles_for_the_a100_with_no_spills() {
    assert_no_kernel_spills(80, 108, 166_912);
}

#[test]
#[cfg_attr(not(python), ignore = "needs SPARSEMILL_TEST_PYTHON")]
fn every_kernel_compiles_for_the_h100_with_no_spills() {
    assert_no_kernel_spills(90, 132, 232_448);
}

#[test]
#[cfg_attr(not(python), ignore = "needs SPARSEMILL_TEST_PYTHON")]
fn a_spill_fails_that_check() {
    let compiler = Compiler::new(&Search::in_prefixes([prefix()], None), None).unwrap();
    let greedy =
        "extern \"C\" __global__ void __launch_bounds__(1024, 2) greedy(volatile float* all) {
        float kept[64];
        #pragma unroll
        for (int at = 0; at < 64; ++at) kept[at] = all[at];
        #pragma unroll
        for (int at = 0; at < 64; ++at) all[at] = kept[63 - at];
    }";
    compiler.compile(greedy, 90, &[]).unwrap();
    assert!(
        compiler
            .compile(greedy, 90, &STRICT)
            .unwrap_err()
            .message
            .contains("Registers are spilled")
    );
}

#[test]
#[cfg_attr(not(python), ignore = "needs SPARSEMILL_TEST_PYTHON")]
fn nvrtc_is_found_in_a_wheel_in_conda_and_in_a_toolkit() {
    let sandbox = Sandbox::new();
    let wheel = Search::in_prefixes([prefix()], None).nvrtc().unwrap();
    assert_eq!(wheel.version, [13, 0], "the pinned one");
    for (variable, folder) in [
        ("VIRTUAL_ENV", "lib/python3.12/site-packages/nvidia/cu13/lib"),
        ("CONDA_PREFIX", "targets/x86_64-linux/lib"),
        ("CUDA_HOME", "lib64"),
    ] {
        let folder = sandbox.path(variable).join(folder);
        std::fs::create_dir_all(folder.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(wheel.path.parent().unwrap(), &folder).unwrap();
        let mut command = sandbox.command(PROGRAM);
        command.arg("doctor").env_clear().env(variable, sandbox.path(variable));
        let report = sandbox.spawn(&mut command).finish().succeeded().stdout;
        assert!(
            report.contains(&format!("NVRTC   ok       13.0 ({}", folder.display())),
            "{report}"
        );
    }
}

/// NVRTC has signal handlers of its own while it compiles, and exit handlers that race with it.
#[test]
#[cfg_attr(not(python), ignore = "needs SPARSEMILL_TEST_PYTHON")]
fn a_signal_while_nvrtc_compiles_ends_the_process_as_usual() {
    let nvrtc = Search::in_prefixes([prefix()], None).nvrtc().unwrap().path;
    let mut interrupted = 0;
    for delay_ms in (0..120).step_by(6) {
        let (mut sandbox, [driver, ..]) = (Sandbox::with_gpu(), sparsemill_stand_in::folders());
        sandbox.set_variable(
            "LD_LIBRARY_PATH",
            std::env::join_paths([&*driver, nvrtc.parent().unwrap()]).unwrap(),
        );
        sandbox.write_ratings(&[5; 6], 20);
        let train = sandbox.start(&["train", "--data", "ratings.csv"], &["train.device=cuda"]);
        // NVRTC opens this library when it first compiles.
        wait_for("the compiler", || {
            let maps = std::fs::read_to_string(format!("/proc/{}/maps", train.pid())).unwrap();
            (maps.contains("libnvrtc-builtins") || !is_alive(train.pid())).then_some(())
        });
        std::thread::sleep(std::time::Duration::from_millis(delay_ms));
        signal(train.pid(), Signal::TERM);
        // If the compiler is done first, the stand-in fails on its machine code.
        let outcome = train.finish();
        assert!(matches!(outcome.status, Some(1 | 143)), "{outcome:?}");
        interrupted += usize::from(outcome.status == Some(143));
    }
    assert!(interrupted > 0);
}
