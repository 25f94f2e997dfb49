// Serves the requests of driver.py on standard input. Each array gets an allocation of exactly its own extent, so that
// a sanitizer sees any access past either end.
#include <cstdio>
#include <cstdlib>
#include <list>
#include <stdexcept>
#include <thread>

#include "linear/part.h"
#include "runtime/request.h"
#include "runtime/threads.h"

using namespace headwise;

namespace {

Index thread_count = 1;

std::int32_t get_num_threads(std::uint32_t* count) { return *count = std::uint32_t(thread_count), 0; }

std::int32_t parallel_for(Index begin, Index end, Index, void (*job)(Index, Index, void*), void* context) {
    std::vector<std::thread> threads;
    for (Index i = begin; i < end; ++i) threads.emplace_back(job, i, i + 1, context);
    for (std::thread& thread : threads) thread.join();
    return 0;
}

void receive(void* to, std::size_t bytes) {
    if (bytes && std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);
}

void send(const void* from, std::size_t bytes) {
    if (bytes) std::fwrite(from, 1, bytes, stdout);
}

template <class T = Index>
T receive() {
    T value;
    receive(&value, sizeof value);
    return value;
}

using Arrays = std::list<std::vector<char>>;

std::vector<View> receive_views(Arrays& memory) {
    std::vector<View> views(receive());
    for (View& view : views) {
        const Index rank = receive();
        if (rank < 0) continue;
        view = {nullptr, true, Type(receive()), int(rank)};
        for (Index axis = 0; axis < rank; ++axis) {
            view.shape[axis] = receive();
            view.stride[axis] = receive() * (view.shape[axis] != 1);
        }
        view.data = memory.emplace_back(receive()).data();
        receive(view.data, memory.back().size());
    }
    return views;
}

template <class T = Index>
std::vector<T> receive_list() {
    std::vector<T> values(receive());
    for (T& value : values) value = receive<T>();
    return values;
}

enum Command { attend, build, run_part };
std::vector<Shared<Part>> parts;

void serve(Index command, Arrays& inputs, Arrays& outputs) {
    if (command == attend) {
        Request request;
        request.task = Task(receive()), request.offset = receive(), request.seed = receive();
        request.scale = receive<double>(), request.softcap = receive<double>(), request.dropout = receive<double>();
        request.mask_program = receive_list();
        request.inputs = receive_views(inputs);
        request.mask_operands = receive_views(inputs);
        request.arrays = receive_views(outputs);
        execute(request);
    } else if (command == build) {
        const int kind = int(receive());
        Recipe recipe{receive_list<double>(), receive_views(inputs), {}};
        for (const Index number : receive_list()) recipe.parts.push_back(number < 0 ? nullptr : parts[number]);
        parts.push_back(build_part(kind, recipe));
    } else {
        const Part& part = *parts[receive()];
        part.run({receive_list(), receive_views(inputs), receive_views(outputs)});
    }
}

}  // namespace

int main(int, char** arguments) {
    if (std::string(arguments[1]) != "best") select_instruction_set(arguments[1]);
    borrow_threads(std::uintptr_t(parallel_for), std::uintptr_t(get_num_threads));
    for (;;) {
        Arrays inputs, outputs;
        const Index command = receive();
        thread_count = receive();
        std::string error;
        Index is_index_error = 0;
        try {
            serve(command, inputs, outputs);
        } catch (const std::logic_error& refusal) {
            error = refusal.what(), is_index_error = dynamic_cast<const std::out_of_range*>(&refusal) != nullptr;
            outputs.clear();
        }
        const Index header[] = {is_index_error, Index(error.size())};
        send(header, sizeof header), send(error.data(), error.size());
        for (const std::vector<char>& array : outputs) send(array.data(), array.size());
        std::fflush(stdout);
    }
}
