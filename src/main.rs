fn main() {
    sparsemill::main(None)
}
