//! Declares in Rust what the host and the kernels both know. The C++ declarations are generated
//! from that, so the two sides cannot disagree about a type.

use std::fmt::Display;

use crate::driver::Ptr;

pub trait CType {
    fn declare(name: &str) -> String;
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl CType for $number {
            fn declare(name: &str) -> String {
                format!("{} {name}", stringify!($number))
            }
        }
    )*};
}

numbers!(i32, u32, u64, f32, f64);

impl<T: CType> CType for Ptr<T> {
    fn declare(name: &str) -> String {
        T::declare(&format!("*{name}"))
    }
}

impl<T: CType, const N: usize> CType for [T; N] {
    fn declare(name: &str) -> String {
        T::declare(&format!("{name}[{N}]"))
    }
}

/// Defines structs for kernels' arguments, and `declarations`, which gives the same structs in C++.
#[macro_export]
macro_rules! cuda_structs {
    ($($(#[$doc:meta])* struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
            #[repr(C)]
            pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }

            impl $crate::CType for $name {
                fn declare(name: &str) -> String {
                    format!("{} {name}", stringify!($name))
                }
            }
        )*

        pub fn declarations() -> String {
            [$(format!(
                "struct {name} {{ {}; }};\nstatic_assert(sizeof({name}) == {});\n",
                [$(<$type as $crate::CType>::declare(stringify!($field))),*].join("; "),
                size_of::<$name>(),
                name = stringify!($name),
            )),*]
            .concat()
        }
    };
}

/// Defines sets of kernels. A source begins with their declarations, so a kernel that is defined with
/// another argument does not compile.
#[macro_export]
macro_rules! cuda_kernels {
    ($(struct $set:ident { $($name:ident: $argument:ty,)* })*) => {$(
        pub struct $set { $(pub $name: $crate::driver::Kernel<$argument>,)* }

        impl $set {
            pub fn declarations() -> String {
                [$(format!(
                    "extern \"C\" __global__ void {}({});\n",
                    stringify!($name),
                    <$argument as $crate::CType>::declare("")
                )),*]
                .concat()
            }

            pub fn new(
                module: &std::rc::Rc<$crate::driver::Module>,
                shared_bytes: usize,
            ) -> Result<Self, sparsemill_core::Failure> {
                Ok(Self { $($name: $crate::driver::Kernel::new(module, stringify!($name), shared_bytes)?,)* })
            }
        }
    )*};
}

/// The text of some files in the calling crate's `device/` folder.
#[macro_export]
macro_rules! device_files {
    ($($file:literal),*) => {
        concat!($(
            "#line 1 \"", $file, "\"\n",
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/device/", $file))
        ),*)
    };
}

pub fn constants<'a>(values: impl IntoIterator<Item = (&'a str, impl Display)>) -> String {
    let declare = |(name, value)| format!("constexpr int {name} = {value};\n");
    values.into_iter().map(declare).collect()
}
